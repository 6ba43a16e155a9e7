"""Answers in OpenAI's shapes, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from redraft.checkpoint.tokenizer import Tokenizer
from redraft.engine.request import Result
from redraft.server.errors import ApiError
from redraft.server.protocol import Body, ChatBody
from redraft.server.worker import Token, Update

Json = dict[str, Any]


class Reply:
    def __init__(self, body: Body, model: str, tokenizer: Tokenizer) -> None:
        self.body, self.tokenizer, self.chat = body, tokenizer, isinstance(body, ChatBody)
        kind = (
            "text_completion"
            if not self.chat
            else "chat.completion.chunk"
            if body.stream
            else "chat.completion"
        )
        identity = f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}"
        self.header = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self.results: dict[int, Result] = {}
        self._begun: set[int] = set()

    async def whole(self, updates: AsyncIterator[Update]) -> Json:
        choices = sorted(
            [self._choice(update) async for update in updates], key=lambda choice: choice["index"]
        )
        return self.header | {"choices": choices, "usage": self.usage()}

    async def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[str]:
        counted = self.body.stream_options.include_usage
        try:
            async for update in updates:
                yield _event(
                    self.header | {"choices": [self._choice(update)]} | ({"usage": None} if counted else {})
                )
        except ApiError as error:
            yield _event(error.body())
            return
        if counted:
            yield _event(self.header | {"choices": [], "usage": self.usage()})
        yield "data: [DONE]\n\n"

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [result for choice, result in self.results.items() if choice % self.body.n == 0]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in self.results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in firsts)},
            "forwards": sum(result.forwards for result in self.results.values()),
            "seconds": max((result.seconds for result in self.results.values()), default=0),
        }

    def _choice(self, update: Update) -> Json:
        if update.result:
            self.results[update.choice] = update.result
        choice: Json = {
            "index": update.choice,
            "logprobs": self._logprobs(update.tokens) if self.body.wants_logprobs else None,
            "finish_reason": update.result and update.result.finish_reason,
        }
        if update.frame:
            choice["step"] = update.frame
        if not self.chat:
            return choice | {"text": update.text}
        role = {} if update.choice in self._begun else {"role": "assistant"}
        self._begun.add(update.choice)
        return choice | {"delta" if self.body.stream else "message": role | {"content": update.text}}

    def _logprobs(self, tokens: list[Token]) -> Json:
        pieces = [self.tokenizer.token_bytes(token.id) for token in tokens]
        # Part of a character has bytes, but no text of its own.
        scored = [
            (piece.decode(errors="replace"), token.logprob)
            for piece, token in zip(pieces, tokens, strict=True)
        ]
        if self.chat:
            return {
                "content": [
                    {"token": text, "logprob": logprob, "bytes": list(piece), "top_logprobs": []}
                    for piece, (text, logprob) in zip(pieces, scored, strict=True)
                ]
            }
        return {
            "tokens": [text for text, _ in scored],
            "token_logprobs": [logprob for _, logprob in scored],
            "top_logprobs": [{text: logprob} for text, logprob in scored],
            "text_offset": [token.offset for token in tokens],
        }


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
