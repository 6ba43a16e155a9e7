"""What clients may send. A field that would change the answer is either honoured or refused by name."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from redraft.data.messages import TEXT_ONLY
from redraft.engine.options import Options, parse_options
from redraft.errors import require
from redraft.llm import Prompt
from redraft.server.errors import ApiError

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
# Other servers' fields that Redraft lacks, with the values under which they ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "best_of": (1,),
    "echo": (False,),
    "store": (False,),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "refusal": (),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "background": (False,),
    "truncation": ("disabled",),
    "conversation": (),
    "max_tool_calls": (),
    "container": (),
}
# Labels, hints, and what clients add to a reply before they send it back.
WITHOUT_EFFECT = {
    "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "name", "annotations",
    "include_obfuscation", "prediction", "prompt_cache_options", "prompt_cache_retention",
    "prompt_cache_breakpoint", "cache_control", "index", "parsed", "parsed_arguments",
    "provider_specific_fields", "thinking_blocks",
}  # fmt: skip

# In place of pydantic's own words.
CAUSES = {
    "extra_forbidden": "unknown field",
    "union_tag_invalid": "the type {tag!r} is not supported; use one of {expected_tags}",
}

MEDIA_PARTS = (
    "image",
    "image_url",
    "input_image",
    "input_audio",
    "video_url",
    "file",
    "input_file",
    "document",
)

Json = dict[str, Any]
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
        known = cls.model_fields
        fields = {key: value for key, value in given.items() if value is not None}
        others = [key for key in fields if key not in known]
        for key in others:
            if key in UNSUPPORTED and fields[key] not in UNSUPPORTED[key]:
                raise ApiError(400, f"{key} is not supported; leave it out", key, "unsupported_parameter")
        # As with lists, the first unknown field is enough to report.
        unknown = next((key for key in others if key not in UNSUPPORTED and key not in WITHOUT_EFFECT), None)
        return {key: value for key, value in fields.items() if key in known or key == unknown}

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest says most.
            problem = max(
                error.errors(), key=lambda each: (len(each["loc"]), each["type"] == "literal_error")
            )
            path = [str(part) for part in problem["loc"] if str(part) != "str" and "[" not in str(part)]
            cause = CAUSES.get(problem["type"], "").format_map(problem.get("ctx", {})) or problem["msg"]
            given_type = problem["input"] if path[-1:] == ["type"] else problem.get("ctx", {}).get("tag")
            if given_type in MEDIA_PARTS:
                cause = TEXT_ONLY
            raise ApiError(400, f"{'.'.join(path) or 'body'}: {cause}", path[0] if path else None) from None


class Lenient(BaseModel):
    """For a part of an earlier reply. Clients send those back with ids and labels, which change nothing."""

    model_config = ConfigDict(strict=True)


Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)],
    takes("stop", f"a string or a list of at most {MAX_STOPS}, each of at most {MAX_STOP_LENGTH} characters"),
]


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ForModel(Strict):
    model: str | None = None


class Body(ForModel):
    """What every API takes. A field with the name of one of `Options` is that option."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    stop: Stops | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # Open WebUI's name for it
    logit_bias: Json | None = None
    json_schema: Json | None = None
    regex: str | None = None
    choices: Items[str] | None = None
    grammar: str | None = None
    decoder: str | None = None
    cache: str | None = None
    refresh_every: Items[int] | None = None
    block_size: int | None = None
    prefix_cache: bool = True

    def prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    def translated(self) -> Json:
        """The options that this API has its own fields for. None leaves an option as it is."""
        return {"repetition_penalty": self.repeat_penalty}

    def options(self) -> Options:
        given = {key: value for key, value in self if key in Options.__dataclass_fields__}
        translated = {key: value for key, value in self.translated().items() if value is not None}
        require(
            not (self.json_schema and "json_schema" in translated),
            "give a response format or json_schema, not both",
        )
        return parse_options(given | translated)


class ConversationBody(Body):
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False

    def thinking_if(self, wanted: bool | None) -> Json:
        """The option that turns reasoning on or off, where the template has that switch."""
        switch = {} if wanted is None else {"enable_thinking": wanted}
        return {"chat_template_kwargs": switch | (self.chat_template_kwargs or {}) or None}


def schema_of(answer_format: Json | None, field: str) -> Json | None:
    """OpenAI's chat API nests the schema one level deeper than the other APIs."""
    match answer_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return schema
    raise ApiError(400, f"{field} must be of type text, json_object, or json_schema with a schema", field)
