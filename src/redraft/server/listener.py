"""Follows one request on the engine's thread, and says what is new to its client."""

import time

from redraft.checkpoint.reply_parser import Reply
from redraft.decoding.trace import Step
from redraft.engine.draft import draft_of
from redraft.engine.reply import ReplyReader
from redraft.engine.request import Request
from redraft.server.backend import Call, Token, Update
from redraft.server.playground import Framer


class Listener:
    def __init__(self, call: Call, choice: int, request: Request) -> None:
        self.call, self.choice, self.request = call, choice, request
        self._reader = ReplyReader(request.output, request.tools) if request.is_chat else None
        self._framer = Framer()
        self._framed: Step | None = None
        self._sent_text = self._sent_tokens = self._timed_tokens = 0
        self._arrivals: list[tuple[float, int]] = []

    def update(self) -> Update | None:
        """After each step that the request took part in."""
        request, output = self.request, self.request.output
        if (count := len(output.token_ids) - self._timed_tokens) > 0:
            self._arrivals.append((time.monotonic(), count))
            self._timed_tokens += count
        if not request.done and not self.call.order.streams:
            return None
        news, frame = self._news(), None
        if request.trace is not None and request.latest_step is not self._framed:
            self._framed = request.latest_step
            draft = draft_of(request, output.tokenizer)
            news, frame = Reply(str(draft), tool_calls=news.tool_calls), self._framer.frame(draft)
            request.trace.clear()  # each step is sent once, and not kept
        if request.done:
            ending = request.result(), output.stop_string, self._arrivals
            return Update(self.choice, news, self._new_tokens(), frame, *ending)
        return Update(self.choice, news, self._new_tokens(), frame) if frame or news != Reply() else None

    def _news(self) -> Reply:
        if self._reader:
            return self._reader.read()
        text = self.request.output.settled[self._sent_text :]
        self._sent_text += len(text)
        return Reply(text)

    def _new_tokens(self) -> list[Token]:
        request, output = self.request, self.request.output
        start, stop = self._sent_tokens, output.settled_tokens
        self._sent_tokens = stop
        likeliest = (
            request.top_logprobs(start, stop) if request.options.top_logprobs else [[]] * (stop - start)
        )
        scores = request.logprobs(start, stop)
        return list(map(Token, output.token_ids[start:stop], scores, output.starts[start:stop], likeliest))
