"""What OpenAI's /v1/responses gives."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from redraft.checkpoint.tokenizer import Tokenizer
from redraft.server.apis.reply import Block, BlockReply, Change, event
from redraft.server.apis.responses import History, Input, ResponsesBody
from redraft.server.backend import Call
from redraft.server.errors import ApiError
from redraft.server.protocol import Json

# What the events that carry each kind of block's text are named after.
SUBJECTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
STATUSES = {None: "in_progress", "stop": "completed", "length": "incomplete"}
ECHOED = {
    "instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "tools",
    "tool_choice", "parallel_tool_calls",
}  # fmt: skip


class ResponsesReply(BlockReply):
    def __init__(
        self, call: Call, body: ResponsesBody, model: str, tokenizer: Tokenizer, history: History
    ) -> None:
        super().__init__(call)
        self.body, self.tokenizer, self.history = body, tokenizer, history
        self.id, self._numbers = f"resp_{secrets.token_hex(16)}", count()
        self.header = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}

    async def changes(self) -> AsyncIterator[Change]:
        async for change in super().changes():
            yield change
        if self.body.store:
            answer = Input.model_validate({"input": list(map(_item, self.blocks))}).as_messages()
            self.history.keep(self.id, [*self.body.conversation(), *answer])

    def as_json(self) -> Json:
        status = STATUSES[self.result.finish_reason if self.result else None]
        state = {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(map(_item, self.blocks)),
            "usage": self._usage(),
        }
        return self.header | self.body.model_dump(include=ECHOED) | state

    async def events(self) -> AsyncIterator[str]:
        yield self._event("created", response=self.as_json())
        yield self._event("in_progress", response=self.as_json())
        try:
            async for change in self.changes():
                yield "".join(self._events_of(*change))
        except ApiError as error:
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            yield self._event("failed", response=self.as_json() | failure)
            return
        response = self.as_json()
        yield self._event(response["status"], response=response)

    def _events_of(self, change: str, block: Block, piece: str) -> Iterator[str]:
        item, subject = _item(block), SUBJECTS[block.kind]
        place: Json = {"item_id": item["id"], "output_index": block.index} | (
            {} if block.call else {"content_index": 0}
        )
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "open":
            begun: Json = item | {"status": "in_progress"} | ({} if block.call else {"content": []})
            yield self._event("output_item.added", output_index=block.index, item=begun)
            if not block.call:
                yield self._event("content_part.added", **place, part=item["content"][0])
        elif change == "grow":
            yield self._event(f"{subject}.delta", **place, **scores, delta=piece)
        else:
            if block.call:
                yield self._event(f"{subject}.done", **place, name=item["name"], arguments=block.text)
            else:
                yield self._event(f"{subject}.done", **place, **scores, text=block.text)
                yield self._event("content_part.done", **place, part=item["content"][0])
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> str:
        return event(
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, named=True
        )

    def _usage(self) -> Json | None:
        if not self.result:
            return None
        prompt, answer = self.call.prompt_tokens, self.call.completion_tokens
        reasoning = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer,
            "output_tokens_details": {
                "reasoning_tokens": min(len(self.tokenizer.encode_rendered(reasoning)), answer)
            },
            "total_tokens": prompt + answer,
        }


def _item(block: Block) -> Json:
    if block.kind == "reasoning":
        content = [{"type": "reasoning_text", "text": block.text}]
        item: Json = {"id": f"rs_{block.id}", "type": "reasoning", "summary": [], "content": content}
    elif block.kind == "text":
        part = {"type": "output_text", "text": block.text, "annotations": []}
        item = {"id": f"msg_{block.id}", "type": "message", "role": "assistant", "content": [part]}
    else:
        call = {"call_id": block.call["id"], "name": block.call["function"]["name"], "arguments": block.text}
        item = {"id": f"fc_{block.id}", "type": "function_call"} | call
    return item | {"status": "completed"}
