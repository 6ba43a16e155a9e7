"""The transformer, the drafter, and what sets each published family apart."""
