"""Answers a file's worth of prompts, resumably, on one engine or on Ray."""
