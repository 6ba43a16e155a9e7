"""Users' files, and the rows and conversations in them."""
