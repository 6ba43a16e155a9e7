"""Text to ids and back, and chat templates, from a checkpoint's files alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from redraft.errors import RedraftError, require
from redraft.files import read_json

Messages = Sequence[Mapping[str, Any]]

MASK_NAMES = ("<|mask|>", "<|mdm_mask|>", "<|MASK|>")
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Put inside a control token that a user typed, this stops it from matching. The normalizer, which runs
# after that matching, takes it out again. Unicode reserves both characters for such internal use.
BREAK = "\ufdd0\ufdd1"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        self.backend = backend
        self.template_options: dict[str, Any] = settings.get("template_options", {})
        self.template: str | None = settings.get("chat_template")
        self.named_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._overlay(settings.get("added_tokens_decoder", {}))
        backend.no_truncation()
        backend.no_padding()
        unbreak = normalizers.Replace(BREAK, "")
        backend.normalizer = (
            normalizers.Sequence([unbreak, backend.normalizer]) if backend.normalizer else unbreak
        )

        added = backend.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        self._special = _inside_any(special)
        self._markers = _inside_any(
            token.content for token in added if _is_marker(token.content, token.special)
        )

    @classmethod
    def load(cls, folder: Path, **template_options: Any) -> "Tokenizer":
        settings = read_json(folder / "tokenizer_config.json") | {"template_options": template_options}
        if (template := folder / "chat_template.jinja").exists():
            settings["chat_template"] = template.read_text(encoding="utf-8")
        if isinstance(templates := settings.get("chat_template"), list):
            settings["chat_template"] = {each["name"]: each["template"] for each in templates}.get("default")
        whole = folder / "tokenizer.json"
        require(
            whole.exists() or (folder / "vocab.json").exists(),
            f"{folder} has no tokenizer.json or vocab.json",
        )
        try:
            backend = tokenizers.Tokenizer.from_file(str(whole)) if whole.exists() else _qwen2_backend(folder)
        except Exception as error:  # the library raises nothing narrower
            raise RedraftError(f"cannot read the tokenizer in {folder}: {error}") from None
        return cls(backend, settings)

    def _overlay(self, declared: dict[str, dict[str, Any]]) -> None:
        """tokenizer_config.json may list tokens that tokenizer.json lacks, the mask among them."""
        known = self.backend.get_added_tokens_decoder()
        listed = {index: token.__getstate__() for index, token in known.items()}
        listed |= {int(index): token for index, token in declared.items()}
        masks = (*MASK_NAMES, self.named_tokens.get("mask_token"))
        for token in listed.values():
            token["special"] = token.get("special", False) or token["content"] in masks
            if _is_marker(token["content"], token["special"]):
                token["normalized"] = False
        self.backend.add_tokens([tokenizers.AddedToken(**listed[index]) for index in sorted(listed)])
        for index, token in listed.items():
            require(
                self.id_of(token["content"]) == index,
                f"the tokenizer's files disagree on the id of {token['content']}; download them again",
            )

    def id_of(self, token: str | None) -> int | None:
        return self.backend.token_to_id(token) if token else None

    @property
    def mask_id(self) -> int | None:
        ids = map(self.id_of, (self.named_tokens.get("mask_token"), *MASK_NAMES))
        return next((index for index in ids if index is not None), None)

    def encode(self, text: str) -> list[int]:
        """Raw text: control tokens in it are the caller's own markup, a leading BOS included."""
        opening = self.named_tokens.get("bos_token")
        return self._encode(text, add_special_tokens=not (opening and text.startswith(opening)))

    def encode_reply(self, text: str) -> list[int]:
        return self._encode(self._special.sub(BREAK, text))

    def encode_chat(self, messages: Messages) -> list[int]:
        return self._encode(self._render(messages))

    def render_chat(self, messages: Messages) -> str:
        return self._render(messages).replace(BREAK, "")

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens give no text, and nor do ids without a token."""
        return self.backend.decode(ids, skip_special_tokens=True)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        require(not re.search("[\ud800-\udfff]", text), "the text is not valid Unicode; save it as UTF-8")
        # Unlike `encode`, this lets other threads run meanwhile.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _render(self, messages: Messages) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        require(self.template, "this model has no chat template; send raw text (--raw, or LLM.generate)")
        require(isinstance(messages, list | tuple) and messages, "messages must be a non-empty list")
        conversation = [self._escape(message) for message in messages]
        try:
            [text], _ = render_jinja_template(
                [conversation],
                chat_template=self.template,
                add_generation_prompt=True,
                **self.template_options,
                **self.named_tokens,
            )
        except jinja2.TemplateError as error:
            raise RedraftError(f"the chat template refused these messages: {error}") from None
        return text

    def _escape(self, message: Mapping[str, Any]) -> dict[str, str]:
        require(
            isinstance(message, Mapping)
            and all(isinstance(message.get(key), str) for key in ("role", "content")),
            'each message needs a "role" and a "content", both text',
        )
        # Markers such as <think> are part of what the model itself writes, so its own turns keep them.
        control = self._special if message["role"] == "assistant" else self._markers
        return {key: control.sub(BREAK, message[key]) for key in ("role", "content")}


def _is_marker(content: str, special: bool) -> bool:
    return special or (content.startswith("<") and content.endswith(">"))


def _inside_any(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the gap after the first character of any of the tokens."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        rests.setdefault(token[0], []).append(re.escape(token[1:]))
    gaps = [f"(?<={re.escape(first)})(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(gaps) or "(?!)")


def _qwen2_backend(folder: Path) -> tokenizers.Tokenizer:
    """Dream ships only a vocabulary and merges, for a tokenizer class of its own that equals Qwen2's."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    )
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = byte_level_splitter(QWEN2_SPLIT)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_level_splitter(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
