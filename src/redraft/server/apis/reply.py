"""What the replies of all APIs share."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from redraft.engine.request import Result
from redraft.server.backend import Call, Update
from redraft.server.protocol import Json


class Reply(ABC):
    def __init__(self, call: Call) -> None:
        self.call = call

    @abstractmethod
    async def whole(self) -> Json:
        """Raises ApiError if decoding fails."""

    @abstractmethod
    def events(self) -> AsyncIterator[str]:
        """Server-sent events. If decoding fails, the last one says so."""


@dataclass
class Block:
    """A stretch of reasoning or of text, or one tool call, whose text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    text: str = ""
    call: Json = field(default_factory=dict)
    id: str = field(default_factory=lambda: secrets.token_hex(12))


Change = tuple[Literal["open", "grow", "close"], Block, str]


class BlockReply(Reply):
    """For the APIs whose answer is a list of blocks, each of which is opened, grows and is closed."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.blocks: list[Block] = []
        self.last: Update | None = None

    @property
    def result(self) -> Result | None:
        return self.last.result if self.last else None

    async def whole(self) -> Json:
        async for _ in self.changes():
            pass
        return self.as_json()

    @abstractmethod
    def as_json(self) -> Json:
        """The reply as it stands."""

    async def changes(self) -> AsyncIterator[Change]:
        blocks = self.blocks
        async for update in self.call.updates():
            self.last = update
            for new in _blocks_in(update):
                piece, new.text = new.text, ""
                if not blocks or new.kind != blocks[-1].kind or new.call:
                    if blocks:
                        yield "close", blocks[-1], ""
                    new.index = len(blocks)
                    blocks.append(new)
                    yield "open", new, ""
                blocks[-1].text += piece
                yield "grow", blocks[-1], piece
        if not blocks:  # clients read the first block without looking
            blocks.append(Block("text", 0))
            yield "open", blocks[0], ""
        yield "close", blocks[-1], ""


def _blocks_in(update: Update) -> list[Block]:
    news = update.news
    words = [Block("reasoning", 0, news.reasoning or ""), Block("text", 0, news.text)]
    calls = [Block("call", 0, call["function"]["arguments"], call) for call in news.tool_calls]
    return [block for block in [*words, *calls] if block.text]


def event(content: Json, named: bool = False) -> str:
    name = f"event: {content['type']}\n" if named else ""
    return f"{name}data: {json.dumps(content)}\n\n"
