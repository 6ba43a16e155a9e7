"""How each family of models writes tool calls and reasoning."""

from redraft.checkpoint.call_formats.base import Call, CallFormat
from redraft.checkpoint.call_formats.gemma_calls import GemmaCalls
from redraft.checkpoint.call_formats.json_calls import JsonCalls, LlamaCalls, MistralCalls
from redraft.checkpoint.call_formats.xml_calls import XmlCalls

__all__ = ["Call", "CallFormat", "JsonCalls", "format_of"]

# Text that only the templates of one format hold.
SIGNS: dict[str, type[CallFormat]] = {
    "<|tool_call>": GemmaCalls,
    "<parameter=": XmlCalls,
    "[TOOL_CALLS]": MistralCalls,
    '"parameters": dictionary': LlamaCalls,
}


def format_of(template: str | None) -> CallFormat:
    """A template that knows no tools gets Qwen's format, which the tool prompt describes."""
    return next((kind for sign, kind in SIGNS.items() if sign in (template or "")), JsonCalls)()
