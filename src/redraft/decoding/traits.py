from typing import NamedTuple


class ModelTraits(NamedTuple):
    """What a decoder may know of its model. Each is the `ModelConfig` field of the same name."""

    vocab_size: int = 0
    autoregressive: bool = False
    shift: bool = False
    causal_context: bool = False
    seeded: bool = False
    edit_tokens: tuple[int, ...] = ()

    @property
    def predicts_next(self) -> bool:
        """Whether a causal row predicts the token after it, and not its own."""
        return self.shift or self.causal_context
