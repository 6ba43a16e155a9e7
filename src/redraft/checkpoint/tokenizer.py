"""Text to ids and back. transformers reads the checkpoint's files, so the ids are the ones that it gives."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from redraft.checkpoint.chat_template import ChatTemplate, Messages, checked_messages, map_text
from redraft.checkpoint.tokenizer_files import load_pretrained
from redraft.errors import RedraftError, require
from redraft.utils.files import read_json

MASK_NAMES = ("<|mask|>", "<|mdm_mask|>", "<|MASK|>", "|<MASK>|", "<[MASK]>")
# Put inside a control token that a user typed, this stops it from matching. The normalizer, which runs
# after that matching, takes it out again. Unicode reserves both characters for such internal use.
BREAK = "\ufdd0\ufdd1"
# Plain words can be added tokens too. Some templates write an empty <think> block, which opens no turn.
TURN_MARKER = re.compile(r"(?!</?think)[<\[].+[>\]]")
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Tokenising takes some hundred bytes for each character, so long text is first counted in pieces.
PIECE_CHARACTERS = 2**15
TOKENS_ADDED_BY_A_CUT = 16


class TooLong(RedraftError):
    """Text that was refused by its length, before all of it was tokenised."""


class Tokenizer:
    """Control tokens are the special ones, and any other that the chat template puts between turns."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        template: str | dict[str, str] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`named_tokens` maps names such as bos_token to their text."""
        self.backend, self.named_tokens = backend, dict(named_tokens)
        self.template_options = dict(template_options or {})
        self.chat_template = ChatTemplate(template, self.named_tokens | self.template_options)
        self.template, self.call_format = self.chat_template.source, self.chat_template.call_format
        self.prepends_bos = False  # to raw text, although the tokenizer's own files do not
        self.declared_special: set[str] = set()  # older files list some that the backend takes for ordinary
        self._whole_texts: dict[tuple[int, bool], str] = {}
        backend.no_truncation()
        backend.no_padding()
        # Some checkpoints forget to mark their mask as special.
        masks = {*MASK_NAMES, self.named_tokens.get("mask_token")}
        added = backend.get_added_tokens_decoder().values()
        backend.add_special_tokens([token.content for token in added if token.content in masks])
        self.added_tokens: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in self.added_tokens.items() if token.special}

    @classmethod
    def load(cls, folder: Path, **template_options: Any) -> "Tokenizer":
        described = read_json(folder / "config.json")
        loaded = load_pretrained(folder, described)
        tokenizer = cls(loaded.backend, loaded.named_tokens, loaded.chat_template, template_options)
        tokenizer.prepends_bos = described.get("model_type") == "Dream"  # as its authors' code does
        tokenizer.declared_special = set(loaded.special_tokens)
        return tokenizer

    def save_backend(self, path: Path) -> None:
        """Writes a tokenizer.json, whichever files this tokenizer came from."""
        self.backend.save(str(path))

    def id_of(self, token: str | None) -> int | None:
        return self.backend.token_to_id(token) if token else None

    @property
    def mask_id(self) -> int | None:
        ids = map(self.id_of, (self.named_tokens.get("mask_token"), *MASK_NAMES))
        return next((index for index in ids if index is not None), None)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Raw text: control tokens in it are the caller's own markup, a leading BOS included.

        Here and below, text that is far longer than `limit` tokens is refused without being tokenised whole.
        """
        bos = self.named_tokens.get("bos_token", "")
        if bos and text.startswith(bos):
            return self.encode_rendered(text, limit)
        # A prompt that is already in the chat format opens as its template has it.
        if self.prepends_bos and text and not self._control.match(text):
            return self.encode_rendered(bos + text, limit)
        return self.encode_rendered(text, limit, add_special_tokens=True)

    def encode_reply(self, text: str, limit: int | None = None) -> list[int]:
        return self.encode_rendered(self.escape(text), limit)

    def encode_continuation(self, text: str) -> list[int]:
        """Rendered text that follows other text, so that SentencePiece may put no space before it."""
        if not self._drops_opening_space:
            return self.encode_rendered(text)
        # Its vocabularies have no piece that joins a newline to what follows.
        return self.encode_rendered("\n" + text)[len(self.encode_rendered("\n")) :]

    def encode_chat(
        self,
        messages: Messages,
        template_arguments: Mapping[str, Any] | None = None,
        limit: int | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """`template_arguments` are `tools`, and whatever else the template reads."""
        render = self.chat_template.render_unfinished if continue_final_message else self.chat_template.render
        return self.encode_rendered(render(*self._escaped(messages, template_arguments)), limit)

    def render_chat(self, messages: Messages) -> str:
        return self.chat_template.render(messages)

    def render_escaped(
        self, messages: Messages, template_arguments: Mapping[str, Any] | None = None, reply: bool = True
    ) -> str:
        """Text for `encode_rendered`, in which only the template's own control tokens count as such."""
        return self.chat_template.render(*self._escaped(messages, template_arguments), reply)

    def escape(self, text: str) -> str:
        return self._control.sub(rf"\g<0>{BREAK}", text)

    def encode_rendered(
        self, text: str, limit: int | None = None, add_special_tokens: bool = False
    ) -> list[int]:
        if limit is not None and len(text) > PIECE_CHARACTERS:
            self._check_length(text, limit)
        require(not re.search("[\ud800-\udfff]", text), "the text is not valid Unicode; save it as UTF-8")
        backend = self._unbreaking_backend if BREAK in text else self.backend
        # Unlike `encode`, this lets other threads run meanwhile.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], continues: bool = False) -> str:
        """Special tokens give no text, and nor do ids without a token.

        SentencePiece drops the space that opens a text. With `continues`, other text came first, so it stays.
        """
        opening, length = self._opening if continues else ([], 0)
        return self.backend.decode([*opening, *ids], skip_special_tokens=True)[length:]

    def is_continued(self, prompt: Sequence[int]) -> bool:
        """Whether an answer carries on this prompt's text. A reply in a chat is a text of its own."""
        if not self._drops_opening_space:
            return False
        opens_reply = self._reply_opening and list(prompt[-len(self._reply_opening) :]) == self._reply_opening
        return not opens_reply and any(map(self.is_visible, prompt))

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends where the model's reasoning begins."""
        opener = self.call_format.reasoning_opener
        ending = self.backend.decode(list(prompt[-len(opener) - 2 :]), skip_special_tokens=False)
        return ending.rstrip().endswith(opener)

    @cached_property
    def markers(self) -> dict[str, int]:
        """The special tokens that mark tool calls and reasoning, by their text."""
        style = self.call_format
        marks = (style.opener, style.closer, style.quote, style.reasoning_opener, style.reasoning_closer)
        return {text: index for index, text in self.special.items() if text in " ".join(marks)}

    def is_visible(self, index: int) -> bool:
        return self.backend.id_to_token(index) not in (None, self.special.get(index))

    def is_byte(self, index: int) -> bool:
        """Whether it is one of SentencePiece's tokens for a single byte."""
        return bool(BYTE_TOKEN.fullmatch(self.backend.id_to_token(index) or ""))

    def whole_text(self, index: int, continues: bool) -> str:
        """The token's text, or nothing if that may depend on the tokens after it."""
        if (index, continues) not in self._whole_texts:
            text = self.decode([index], continues)
            is_part = text.endswith("\ufffd") or self.is_byte(index)
            self._whole_texts[index, continues] = "" if is_part else text
        return self._whole_texts[index, continues]

    def token_bytes(self, index: int) -> bytes:
        """What the token adds to the text, as UTF-8. It may be a part of a character."""
        token, text = self.backend.id_to_token(index) or "", self.decode([index], continues=True)
        if "\ufffd" not in text or "\ufffd" in token:
            return text.encode()
        if byte := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return bytes(BYTE_LEVEL_ALPHABET[character] for character in token)

    def _escaped(self, messages: Messages, arguments: Mapping[str, Any] | None) -> tuple[Any, Any]:
        """Checked first, as a control token may be split between parts, or spelled in JSON's escapes."""
        return map_text(checked_messages(messages), self.escape), map_text(arguments or {}, self.escape)

    def _check_length(self, text: str, limit: int) -> None:
        count = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            count += len(self.encode_rendered(text[start : start + PIECE_CHARACTERS])) - TOKENS_ADDED_BY_A_CUT
            if count > limit:
                raise TooLong(
                    f"the prompt's {len(text):,} characters exceed the model's context of {limit} tokens; "
                    "shorten the prompt"
                )

    @cached_property
    def _control(self) -> re.Pattern[str]:
        others = [token.content for token in self.added_tokens.values() if not token.special]
        markup = self.chat_template.markup() if others else ""
        markers = [token for token in others if token in markup and TURN_MARKER.fullmatch(token)]
        return first_character_of({*self.special.values(), *self.declared_special, *markers})

    @cached_property
    def _unbreaking_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        unbreak = normalizers.Replace(BREAK, "")
        backend.normalizer = (
            normalizers.Sequence([unbreak, backend.normalizer]) if backend.normalizer else unbreak
        )
        # Any that were matched after the normalizer would be whole again by then.
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in self.added_tokens.values()
                if token.normalized and self._control.match(token.content)
            ]
        )
        return backend

    @cached_property
    def _opening(self) -> tuple[list[int], int]:
        """An ordinary token to decode others behind, and the length of its text."""
        for index in range(self.backend.get_vocab_size()):
            if (text := self.decode([index])).isalnum() and not self.is_byte(index):
                return [index], len(text)
        return [], 0

    @cached_property
    def _drops_opening_space(self) -> bool:
        space = self.id_of("▁")
        return space is not None and self.decode([space]) != self.decode([space], continues=True)

    @cached_property
    def _reply_opening(self) -> list[int]:
        """The tokens that the chat template puts after any user's message."""
        try:
            one, other = (self.encode_chat([{"role": "user", "content": text}])[::-1] for text in "12")
        except RedraftError:
            return []
        shared = one[: shared_length(one, other)][::-1]
        return shared if self.backend.decode(shared, skip_special_tokens=False).strip() else []


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    """How far two sequences agree."""
    return sum(takewhile(bool, (mine == theirs for mine, theirs in zip(one, other, strict=False))))


def first_character_of(tokens: Iterable[str]) -> re.Pattern[str]:
    rests: dict[str, list[str]] = {}
    for token in tokens:
        rests.setdefault(token[0], []).append(re.escape(token[1:]))
    starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(starts) or "(?!)")


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the rest, in order, for the characters from U+0100 on."""
    characters = sorted(pre_tokenizers.ByteLevel.alphabet())
    unprintable = (byte for byte in range(256) if chr(byte) not in characters)
    return {each: ord(each) if ord(each) < 256 else next(unprintable) for each in characters}


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


def byte_level_splitter(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
