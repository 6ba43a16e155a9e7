"""A row as training examples: one for each reply, or for each piece of plain text.

Each reply stands alone behind the turns before it, as it will when it is decoded. In one long sequence, a
diffusion model would see the turns after it too.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.tokenizer import PIECE_CHARACTERS, TooLong, shared_length
from redraft.data.conversations import as_plain_text
from redraft.data.messages import Message, is_supervised
from redraft.data.rows import Row
from redraft.errors import require
from redraft.training.distill import DISTILLED_KEY, DISTILLED_VERSION

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
IGNORED_LABEL = -100


class Example(NamedTuple):
    tokens: NDArray[np.int32]  # the prompt, the reply and the end-of-turn token
    prompt_length: int
    finished: bool = True  # False for a piece of text that goes on, and so has no end token


def is_marked_up(row: Row) -> bool:
    """Whether the row says itself what its tokens are, and which of them to learn."""
    return isinstance(row.get("input_ids", "segments"), list)


class ExampleEncoder:
    """Counts what it leaves out."""

    def __init__(self, checkpoint: Checkpoint, limit: int) -> None:
        self.tokenizer, self.stop_ids, self.limit = checkpoint.tokenizer, checkpoint.stop_ids, limit
        self.vocab_size = checkpoint.config.vocab_size
        self.too_long: list[str] = []  # where each such example came from
        self.unwanted = 0

    def encode(self, row: Row) -> list[Example]:
        require(row.get(DISTILLED_KEY) in (None, DISTILLED_VERSION), "a later Redraft wrote this; upgrade")
        if is_marked_up(row):
            examples = self._marked_up(row)
        else:
            examples = self._replies(row) if (text := row.conversation.text) is None else self._pieces(text)
        kept = []
        try:
            for example in examples:
                if len(example.tokens) <= self.limit:
                    kept.append(example)
                else:
                    self.too_long.append(row.source)
        except TooLong:
            self.too_long.append(row.source)
        return kept

    def _replies(self, row: Row) -> Iterator[Example]:
        messages = row.conversation.messages
        # A greeting that opens the conversation answers nothing.
        replies = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
        if not replies:
            require(not row.conversation.has_turns, "the conversation has no reply to learn from")
            row.response()  # says what is wrong with it
        if row.get(DISTILLED_KEY):  # only the last reply is the model's own
            replies = replies[-1:]
        for at in replies:
            history, reply = messages[:at], messages[at]
            if not is_supervised(reply):
                self.unwanted += 1
                continue
            require(isinstance(reply["content"], str), '"content" must be text')
            require(reply["content"].strip() or reply.get("tool_calls"), "the response is empty")
            if self.tokenizer.template:
                yield self._templated(history, reply, row.conversation.template_arguments)
            else:
                yield self._plain(history, reply, row.conversation.template_arguments)

    def _templated(self, history: list[Message], reply: Message, arguments: Mapping[str, Any]) -> Example:
        """The template's own tokens for the conversation, up to the end of this reply's turn."""
        tokenizer = self.tokenizer
        asked = tokenizer.render_escaped(history, arguments)
        whole = tokenizer.render_escaped([*history, reply], arguments, reply=False)
        prompt, agreed = tokenizer.encode_rendered(asked, self.limit), shared_length(asked, whole)
        # The two may part within the reply's opening, as when only the prompt has an empty <think> block.
        # If they part before it, the template rewrites earlier turns, and decoding sees the prompt's.
        if agreed < len(asked) and agreed < shared_length(
            asked, tokenizer.render_escaped(history, arguments, reply=False)
        ):
            content = reply["content"]
            require(not reply.get("tool_calls"), "the chat template rewrites the turns before this tool call")
            self._report_lost_parts(reply, tokenizer.escape(content))
            return self._ended([*prompt, *tokenizer.encode_reply(content, self.limit)], len(prompt))
        self._report_lost_parts(reply, whole)
        # A reply with no reasoning of its own follows the prompt's empty block, as it will in decoding.
        style = tokenizer.call_format
        opened = asked.rfind(style.reasoning_opener)
        if (
            asked.rstrip().endswith(style.reasoning_closer)
            and 0 <= opened <= agreed
            and style.reasoning_closer not in whole[opened:]
        ):
            whole = asked + whole[opened:]
        tokens = tokenizer.encode_rendered(whole, self.limit)
        return self._ended(tokens, shared_length(prompt, tokens))

    def _plain(self, history: list[Message], reply: Message, arguments: Mapping[str, Any]) -> Example:
        require(
            not arguments.get("tools") and not any(each.get("tool_calls") for each in [*history, reply]),
            "this model has no chat template to write tools with; add a chat_template.jinja to its folder",
        )
        self._report_lost_parts(reply, self.tokenizer.escape(reply["content"]))
        asked, said = (self.tokenizer.escape(text) for text in (as_plain_text(history), reply["content"]))
        prompt, whole = (self.tokenizer.encode(text, self.limit) for text in (asked, asked + said))
        # Decoding starts from the prompt's own tokens, so none may merge with the reply's.
        if whole[: len(prompt)] != prompt:
            whole = [*prompt, *self.tokenizer.encode_continuation(said)]
        return self._ended(whole, len(prompt))

    def _ended(self, tokens: list[int], start: int) -> Example:
        """What a template writes after the end of the turn is not the model's to write."""
        end = next((at for at in range(start, len(tokens)) if tokens[at] in self.stop_ids), None)
        turn = [*tokens, self.stop_ids[0]] if end is None else tokens[: end + 1]
        return Example(np.array(turn, np.int32), start)

    def _report_lost_parts(self, reply: Message, rendered: str) -> None:
        parts = {key: reply[key] for key in REASONING_KEYS if isinstance(reply.get(key), str)}
        for name, text in (parts | {"part of a reply's content": reply["content"]}).items():
            pieces = re.split(r"</?think>", self.tokenizer.escape(text))
            if not all(piece.strip() in rendered for piece in pieces):
                self.tokenizer.chat_template.report_left_out(name)

    def _pieces(self, text: str) -> Iterator[Example]:
        """Text has no prompt but a BOS. It ends with the end of text, and is cut to fit."""
        first, *rest = re.findall(rf"(?s).{{1,{PIECE_CHARACTERS}}}\S{{0,256}}", text)  # whole, it takes GBs
        tokens = self.tokenizer.encode(first)
        for part in rest:
            tokens += self.tokenizer.encode_continuation(part)
        if tokens[-1] not in self.stop_ids:
            tokens.append(self.stop_ids[-1])
        opening = int(tokens[0] in self.tokenizer.special)
        for start in range(0, len(tokens), self.limit):
            piece = np.array(tokens[start : start + self.limit], np.int32)
            if len(piece) > 1:  # a lone end token has nothing to be predicted from
                yield Example(piece, 0 if start else opening, finished=start + self.limit >= len(tokens))

    def _marked_up(self, row: Row) -> Iterator[Example]:
        """Token ids with labels or a mask, or Axolotl's segments. Each run of tokens to learn is a reply."""
        tokens = row.get("input_ids") or []
        learnt: list[Any] = []
        if not tokens:
            for segment in row.need("segments"):
                fits = (
                    isinstance(segment, dict) and isinstance(segment.get("text"), str) and "label" in segment
                )
                require(fits, 'each segment needs a "text" and a "label"')
                ids = self.tokenizer.encode_rendered(segment["text"], self.limit)
                tokens, learnt = tokens + ids, learnt + [segment["label"]] * len(ids)
        elif isinstance(labels := row.get("labels"), list):
            learnt = [label != IGNORED_LABEL for label in labels]
        else:
            learnt = row.get("completion_mask", "assistant_masks", "attention_mask") or [True] * len(tokens)
        require(
            all(type(token) is int and 0 <= token < self.vocab_size for token in tokens),
            f"token ids must be integers from 0 to {self.vocab_size - 1}",
        )
        require(isinstance(learnt, list) and len(learnt) == len(tokens), "each token needs one label")
        self.unwanted += not any(learnt)
        start = 0
        for is_learnt, run in groupby(learnt, bool):
            end = start + len(list(run))
            if is_learnt:
                yield Example(np.array(tokens[:end], np.int32), start, tokens[end - 1] in self.stop_ids)
            start = end
