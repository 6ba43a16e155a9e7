"""One file for each API: the body that it takes, and the reply that it gives, whole or streamed."""
