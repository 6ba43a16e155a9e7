"""What clients may send. A field that would change the answer is either honoured or refused by name."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from redraft.engine.options import Options, parse_options
from redraft.llm import Prompt
from redraft.server.errors import ApiError

MAX_CHOICES = 16
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
# OpenAI fields that Redraft lacks, with the values under which they ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "tool_calls": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "best_of": (1,),
    "echo": (False,),
    "store": (False,),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "refusal": (),
}
WITHOUT_EFFECT = {
    "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls",
    "name", "annotations", "include_obfuscation", "prediction", "prompt_cache_options",
    "prompt_cache_retention", "prompt_cache_breakpoint",
}  # fmt: skip

T = TypeVar("T")
# Checking stops at the first bad item. An error for each item of a long list takes seconds, and a gigabyte.
Items = Annotated[list[T], Field(fail_fast=True)]


def takes(field: str, description: str) -> WrapValidator:
    """For a field with several forms, where pydantic would only say why the first does not fit."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ApiError(400, f"{field} must be {description}", field) from None

    return WrapValidator(validate)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def drop_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {
            key: value for key, value in given.items() if value is not None and key not in WITHOUT_EFFECT
        }
        for key in fields.keys() & UNSUPPORTED.keys():
            if fields.pop(key) not in UNSUPPORTED[key]:
                raise ApiError(400, f"{key} is not supported; leave it out", key, "unsupported_parameter")
        # As with lists, the first unknown field is enough to report.
        known = cls.model_fields
        for key in [key for key in fields if key not in known][1:]:
            del fields[key]
        return fields


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]

    def plain(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(Strict):
    include_usage: bool = False


Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)],
    takes("stop", f"a string or a list of at most {MAX_STOPS}, each of at most {MAX_STOP_LENGTH} characters"),
]
Prompts = Annotated[
    str | Items[str] | Items[int] | Items[Items[int]],
    takes("prompt", "text, a list of integer token ids, or a list of either"),
]


class Body(Strict):
    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Stops | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Redraft's own:
    decoder: str | None = None
    diffusing: bool = False
    top_k: int | None = None
    cache: str | None = None
    block_size: int | None = None
    ignore_eos: bool = False
    prefix_cache: bool = True

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest says most.
            problem = max(
                error.errors(), key=lambda each: (len(each["loc"]), each["type"] == "literal_error")
            )
            path = [str(part) for part in problem["loc"] if str(part) != "str" and "[" not in str(part)]
            cause = "unknown field" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise ApiError(400, f"{'.'.join(path) or 'body'}: {cause}", path[0] if path else None) from None
        if body.diffusing and not body.stream:
            raise ApiError(400, "diffusing needs stream: true", "diffusing")
        return body

    def prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    @property
    def wants_logprobs(self) -> bool:
        raise NotImplementedError

    def options(self, choice: int) -> Options:
        """Each of the n choices has its own seed, or they would all be the same."""
        given = {key: value for key, value in self if key in Options.__dataclass_fields__}
        seed = None if self.seed is None else self.seed + choice
        return parse_options(given | {"seed": seed, "trace": self.diffusing})


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False

    @model_validator(mode="after")
    def prefer_the_newer_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def prompts(self) -> Sequence[Prompt]:
        return [[message.plain() for message in self.messages]]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs


class CompletionBody(Body):
    prompt: Prompts
    suffix: str | None = None
    logprobs: int | None = Field(None, ge=0, le=1)

    def prompts(self) -> Sequence[Prompt]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None
