from dataclasses import dataclass, field
from typing import Any

from redraft.decoding.trace import Step
from redraft.engine.output import FinishReason

Alternatives = list[tuple[int, float]]  # (token id, log-probability), likeliest first


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    steps: int  # denoising forwards
    forwards: int  # every call of the model
    positions_fed: int = field(compare=False)  # to all of them together
    rollbacks: int
    fallbacks: int
    logprobs: list[float] = field(compare=False, repr=False)  # of each token, when it was last committed
    cached_tokens: int = field(compare=False)  # of the prompt, taken from earlier requests
    seconds: float = field(compare=False)
    trace: list[Step] | None = field(repr=False)
    draft_forwards: int = field(default=0, compare=False)  # calls of the drafter
    top_logprobs: list[Alternatives] | None = field(default=None, compare=False, repr=False)  # for each token
    # Of a chat, whose `text` holds neither.
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)  # their ids are random
    reasoning: str | None = None
