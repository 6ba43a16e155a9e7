import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from redraft.checkpoint.tools import parse_tools
from redraft.decoding import Decoder, parse_decoder
from redraft.decoding.spans import Cache
from redraft.errors import RedraftError, one_line, require
from redraft.utils.settings import build, check_range, check_types

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")
LONGEST_CONSTRAINT = 2**18  # characters
DEEPEST_SCHEMA = 100  # levels of JSON


@dataclass(frozen=True)
class Options:
    """One request's settings. None leaves the choice to the model."""

    max_tokens: int | None = None
    decoder: str | Decoder | type[Decoder] | None = None
    cache: Cache | None = None
    refresh_every: tuple[int, ...] = ()  # under the features cache: steps for the prompt, and for the answer
    block_size: int | None = None
    stop: tuple[str, ...] = ()
    suffix: str = ""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    ignore_eos: bool = False
    trace: bool = False
    prefix_cache: bool = True  # False takes nothing from earlier requests

    n: int = 1  # answers for each prompt
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the answer
    presence_penalty: float = 0.0  # these two, on the answer's alone
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    top_logprobs: int = 0
    stop_token_ids: tuple[int, ...] = ()

    # At most one constraint:
    json_schema: dict[str, Any] | None = None  # or its JSON text, or a pydantic model
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None  # in Lark or GBNF

    # For conversations:
    tools: tuple[Mapping, ...] = ()
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        for name, value in self._normalised().items():
            object.__setattr__(self, name, value)
        check_types(self)
        check_range(self, "max_tokens block_size n", 1)
        check_range(self, "temperature top_k", 0)
        check_range(self, "min_p", 0, 1)
        check_range(self, "presence_penalty frequency_penalty", -2, 2)
        check_range(self, "repetition_penalty", 0.01, 100)
        check_range(self, "top_logprobs", 0, 20)
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
        steps = self.refresh_every
        require(
            not steps or (len(steps) == 2 and min(steps) > 0), "refresh_every must be two positive integers"
        )
        require(all(self.stop), "a stop string cannot be empty")
        self._check_constraint()
        parse_tools(self.tools, self.tool_choice)

    @property
    def constraint_name(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def sample(self, index: int) -> "Options":
        """For one of the `n` answers. Each has a seed of its own."""
        return (
            self if self.n == 1 else replace(self, n=1, seed=None if self.seed is None else self.seed + index)
        )

    def _normalised(self) -> dict[str, Any]:
        """The fields that were given in another form than the one kept."""
        changed: dict[str, Any] = {
            name: tuple(value)
            for name in ("stop", "stop_token_ids", "choices", "tools")
            if isinstance(value := getattr(self, name), list)
        }
        if isinstance(self.stop, str):
            changed["stop"] = (self.stop,)
        if self.top_k == -1:  # as vLLM's clients say "no limit"
            changed["top_k"] = 0
        if self.logit_bias is not None:
            changed["logit_bias"] = _parse_logit_bias(self.logit_bias) or None
        if self.json_schema is not None:
            changed["json_schema"] = _parse_schema(self.json_schema)
        return changed

    def _check_constraint(self) -> None:
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        require(len(given) < 2, f"an answer takes one constraint; give only one of {' and '.join(given)}")
        for name in given:
            require(getattr(self, name) or name == "json_schema", f"{name} cannot be empty")
            require(not self.ignore_eos, f"{name} and ignore_eos contradict each other; leave one out")
            if name != "json_schema":
                check_constraint_size(name, "|".join(self.choices or [getattr(self, name)]))


def parse_options(given: dict[str, Any]) -> Options:
    values = dict(given)
    for field in fields(Options):
        if values.get(field.name) is None:
            values.pop(field.name, None)
    if isinstance(values.get("decoder"), str | type):
        values["decoder"] = parse_decoder(values["decoder"])
    return build(Options, values, "option")


def check_constraint_size(name: str, text: str) -> None:
    require(
        len(text) <= LONGEST_CONSTRAINT,
        f"{name} has {len(text):,} characters, and at most {LONGEST_CONSTRAINT:,} are compiled; shorten it",
    )


def _parse_schema(given: Any) -> dict[str, Any]:
    """A copy, as JSON would give it back."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False, ensure_ascii=False)
        check_constraint_size("json_schema", text)
        schema = json.loads(text)
    except RedraftError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RedraftError(f"json_schema is not valid JSON ({one_line(error)}); correct it") from None
    require(isinstance(schema, dict), 'json_schema must be an object, such as {"type": "string"}')
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for items in inner for each in items if isinstance(each, dict | list)]):
            return schema
    raise RedraftError(f"json_schema is nested more than {DEEPEST_SCHEMA} deep; flatten it with $defs")


def _parse_logit_bias(given: Any) -> dict[int, float]:
    """JSON has only text for keys."""
    needs = "logit_bias must map token ids to numbers from -100 to 100"
    require(isinstance(given, Mapping), needs)
    for token, bias in given.items():
        is_id = (
            token.isdecimal() and len(token) < 10 if isinstance(token, str) else isinstance(token, Integral)
        )
        require(
            is_id and isinstance(bias, int | float | np.number) and -100 <= bias <= 100,
            f"{needs}, not {token!r} to {bias!r}",
        )
    return {int(token): float(bias) for token, bias in given.items()}
