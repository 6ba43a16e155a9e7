"""How a linear module's weights are held and applied, in each format."""
