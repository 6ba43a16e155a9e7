"""The tools that a request offers to the model, given in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redraft.errors import RedraftError, one_line, require

Json = dict[str, Any]
TOOL_SHAPE = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
CHOICE_SHAPE = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tools:
    definitions: list[Json]  # of those that may be called, as chat templates read them
    required: bool  # the reply must be a call
    parallel: bool  # it may hold several

    @property
    def functions(self) -> dict[str, Json]:
        return {tool["function"]["name"]: tool["function"] for tool in self.definitions}


def parse_tools(
    tools: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = True,
) -> Tools | None:
    """None if nothing may be called. The model is then not told of the tools, so it is not tempted."""
    require(isinstance(tools, list | tuple | None), f"tools must be a list of {TOOL_SHAPE}")
    by_name: dict[str, Json] = {}
    for index, tool in enumerate(tools or ()):
        name = _checked_name(tool, f"tools.{index}")
        require(name not in by_name, f"two tools are named {name!r}; rename one")
        by_name[name] = {"type": "function", **tool}
    mode, names = _read_choice(tool_choice or "auto")
    for name in names or ():
        require(name in by_name, f"tool_choice names {name!r}, which is not in tools; add it there")
    allowed = [tool for name, tool in by_name.items() if names is None or name in names]
    require(allowed or mode in ("auto", "none"), "tool_choice asks for a call, so give tools")
    if mode == "none" or not allowed:
        return None
    return Tools(
        allowed, required=mode != "auto", parallel=parallel_tool_calls is not False and mode != "one"
    )


def template_arguments(chat_template_kwargs: Mapping[str, Any] | None, tools: Tools | None) -> Json:
    return {**(chat_template_kwargs or {}), **({"tools": tools.definitions} if tools else {})}


def _checked_name(tool: Any, place: str) -> str:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    require(is_function and isinstance(tool.get("function"), Mapping), f"{place} must be {TOOL_SHAPE}")
    name, parameters = tool["function"].get("name"), tool["function"].get("parameters") or {}
    require(
        isinstance(name, str) and name and all(each.isalnum() or each in "_-.:/" for each in name),
        f"{place} needs a name made of letters, digits, _ and -",
    )
    require(
        isinstance(parameters, Mapping) and parameters.get("type", "object") == "object",
        f'the parameters of {name} must be a JSON schema of "type": "object"',
    )
    try:
        json.dumps(tool, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RedraftError(f"{place} must hold only JSON values ({one_line(error)})") from None
    return name


def _read_choice(choice: Any) -> tuple[str, list[str] | None]:
    """The mode, and the names that it is limited to."""
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function", "function": {"name": str(name)}}:
            return "one", [name]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]},
        }:
            return mode, [_checked_name(tool, "each of allowed_tools") for tool in some]
    raise RedraftError(f"tool_choice must be {CHOICE_SHAPE}")
