"""Runs one model on several processes."""
