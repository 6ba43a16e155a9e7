"""Finds checkpoints, and reads their weights, tokenizers and chat templates."""
