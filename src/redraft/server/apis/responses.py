"""What OpenAI's /v1/responses takes, and the conversations that it keeps for `previous_response_id`."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PrivateAttr, Tag

from redraft.llm import Prompt
from redraft.server.errors import ApiError
from redraft.server.protocol import ConversationBody, Items, Json, Lenient, Strict, schema_of

KEPT_RESPONSES = 256


class Text(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class MessageItem(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Text]

    def add_to(self, messages: list[Json]) -> None:
        text = _joined(self.content)
        if self.role == "assistant":
            turn = _assistants_turn(messages)
            turn["content"] = f"{turn['content']}\n{text}" if turn["content"] else text
        else:
            messages.append({"role": "user" if self.role == "user" else "system", "content": text})


class ReasoningItem(Lenient):
    content: Items[Text] | None = None

    def add_to(self, messages: list[Json]) -> None:
        _assistants_turn(messages)["reasoning_content"] = _joined(self.content or "")


class CallItem(Lenient):
    call_id: str
    name: str
    arguments: str

    def add_to(self, messages: list[Json]) -> None:
        function = {"name": self.name, "arguments": self.arguments}
        call = {"id": self.call_id, "type": "function", "function": function}
        _assistants_turn(messages).setdefault("tool_calls", []).append(call)


class ResultItem(Lenient):
    call_id: str
    output: str | Items[Text]

    def add_to(self, messages: list[Json]) -> None:
        messages.append({"role": "tool", "tool_call_id": self.call_id, "content": _joined(self.output)})


def _type_of(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(_type_of),
]


class Tool(Lenient):
    type: Literal["function"]  # the others run on OpenAI's own servers
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class TextSettings(Strict):
    format: Json | None = None


class Reasoning(Lenient):
    effort: str | None = None


class Input(Strict):
    input: str | Items[Item]

    def as_messages(self) -> list[Json]:
        """Reasoning, text and calls in a row are one turn of the assistant's."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        messages: list[Json] = []
        for item in self.input:
            item.add_to(messages)
        return messages


class History:
    """The conversations of the latest responses, in memory only."""

    def __init__(self) -> None:
        self._conversations: OrderedDict[str, list[Json]] = OrderedDict()

    def keep(self, response_id: str, conversation: list[Json]) -> None:
        self._conversations[response_id] = conversation
        if len(self._conversations) > KEPT_RESPONSES:
            self._conversations.popitem(last=False)

    def recall(self, response_id: str) -> list[Json]:
        if response_id not in self._conversations:
            problem = (
                f"this server keeps only its last {KEPT_RESPONSES} responses, and that is not one of them"
            )
            raise ApiError(404, f"{problem}; send the whole conversation as input", "previous_response_id")
        return self._conversations[response_id]


class ResponsesBody(ConversationBody, Input):
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    text: TextSettings = TextSettings()
    reasoning: Reasoning = Reasoning()
    include: Items[Literal["reasoning.encrypted_content"]] | None = None  # reasoning always comes as text
    _earlier: list[Json] = PrivateAttr(default_factory=list)

    def follow(self, history: History) -> None:
        if self.previous_response_id:
            self._earlier = history.recall(self.previous_response_id)

    def conversation(self) -> list[Json]:
        """Without the instructions, which a later response does not inherit."""
        return [*self._earlier, *self.as_messages()]

    def prompts(self) -> Sequence[Prompt]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [[*system, *self.conversation()]]

    def translated(self) -> Json:
        own = {
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(tool.model_dump(exclude_none=True)) for tool in self.tools],
            "tool_choice": _nested(self.tool_choice),
            "json_schema": schema_of(self.text.format, "text.format"),
        }
        effort = self.reasoning.effort
        return super().translated() | own | self.thinking_if(effort != "none" if effort else None)


def _nested(flat: Any) -> Any:
    """A tool or a choice of tools, as the chat API has it."""
    match flat:
        case {"type": "function", **function}:
            return {"type": "function", "function": function}
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": list(map(_nested, tools))},
            }
    return flat


def _assistants_turn(messages: list[Json]) -> Json:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _joined(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
