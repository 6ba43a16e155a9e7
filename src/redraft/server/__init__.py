"""An OpenAI-compatible server over the one batching engine."""
