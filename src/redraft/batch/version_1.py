"""How Redraft 0.1.0 read rows and described jobs. Its unfinished files can be recognised in no other way.

Nothing here may change, or those files would no longer resume.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tokenizers

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.tokenizer import BREAK, Tokenizer, first_character_of
from redraft.checkpoint.weights import shard_names
from redraft.data.rows import Row
from redraft.decoding import parse_decoder
from redraft.engine.options import Options
from redraft.errors import require
from redraft.utils.identity import settings_identity

if TYPE_CHECKING:
    from redraft.batch.cluster import Cluster
    from redraft.llm import LLM

OPTIONS = (
    "max_tokens", "decoder", "cache", "refresh_every", "block_size", "stop", "suffix", "temperature", "top_p",
    "top_k", "seed", "ignore_eos", "trace",
)  # fmt: skip
CONFIG_FIELDS = {
    "ModelConfig": "vocab_size hidden_size layers heads kv_heads head_dim mlp_width context norm_eps "
    "rope_theta rotary_dim rope_stretch qk_norm qkv_bias tied moe attention block_size grid shift mask_id",
    "MoEConfig": "layers experts top_k width shared_width scoring groups top_groups scale",
}


class Encoder:
    """It took tokenizer.json as it is, and spelled out users' added tokens in angle brackets."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        current, file = checkpoint.tokenizer, checkpoint.folder / "tokenizer.json"
        backend = tokenizers.Tokenizer.from_str(
            file.read_text("utf-8") if file.exists() else current.backend.to_str()
        )
        backend.add_tokens([token for _, token in sorted(current.added_tokens.items())])
        self.tokenizer = Tokenizer(backend, current.named_tokens, current.template, current.template_options)
        added = (token.content for token in current.added_tokens.values())
        markers = {*current.special.values(), *(each for each in added if each[0] + each[-1] == "<>")}
        self.tokenizer.declared_special = markers
        self._special, self._markers = (
            first_character_of(current.special.values()),
            first_character_of(markers),
        )

    def prompt(self, row: Row, raw: bool = False, with_answer: bool = False) -> list[int]:
        if ids := row.token_ids():
            return ids
        stored = _stored_prompt(row)
        if isinstance(stored, str) and raw:
            return self.tokenizer.encode(stored)
        messages = [{"role": "user", "content": stored}] if isinstance(stored, str) else stored
        asked = messages if with_answer or not _ends_in_reply(messages) else messages[:-1]
        return self.tokenizer.encode_rendered(self.tokenizer.render_chat([*map(self._escaped, asked)]))

    def reply(self, row: Row) -> list[int]:
        if not row.columns.response and _ends_in_reply(stored := _stored_prompt(row)):
            text = stored[-1]["content"]
        else:
            text = row.text(*[row.columns.response] if row.columns.response else ["response", "answer"])
        return self.tokenizer.encode_rendered(self._special.sub(rf"\g<0>{BREAK}", text))

    def _escaped(self, message: dict[str, Any]) -> dict[str, str]:
        keys = ("role", "content")
        require(
            all(isinstance(message.get(key), str) for key in keys), "Redraft 0.1.0 did not read such rows"
        )
        control = self._special if message["role"] == "assistant" else self._markers
        return {key: control.sub(rf"\g<0>{BREAK}", message[key]) for key in keys}


def describe_job(
    llm: "LLM | Cluster", options: Options, prompts: Sequence[list[int]], rows: Sequence[Row]
) -> list[object]:
    """Each description that may lie behind the digest in a version 1 journal of this job."""
    if settings_identity(options, ignoring=(*OPTIONS, "prefix_cache")):
        return []
    folder = llm.checkpoint.folder.resolve()
    weights = [(name, (folder / name).stat().st_mtime_ns) for name in shard_names(folder)]
    model = [folder, weights, llm.checkpoint.record, _repr(llm.config), llm.dtype, llm.quantize]
    decoders = [options.decoder or llm.decoder]
    if llm.config.autoregressive:  # every decoder gives an autoregressive model's own text
        decoders.append(parse_decoder("threshold:threshold=0.9"))
    settings = {name: getattr(options, name) for name in OPTIONS}
    fields = [row.fields for row in rows]
    return [[model, settings | {"decoder": str(decoder)}, prompts, fields] for decoder in decoders]


def _stored_prompt(row: Row) -> Any:
    if not row.columns.prompt and isinstance(messages := row.get("messages"), list):
        return messages
    names = [row.columns.prompt] if row.columns.prompt else ["prompt", "question"]
    return prompt if isinstance(prompt := row.get(*names), list) else row.text(*names)


def _ends_in_reply(prompt: Any) -> bool:
    return isinstance(prompt, list) and prompt[-1].get("role") == "assistant"


def _repr(value: object) -> str:
    if (names := CONFIG_FIELDS.get(type(value).__name__)) is None:
        return repr(value)
    shown = ", ".join(f"{name}={_repr(getattr(value, name))}" for name in names.split())
    return f"{type(value).__name__}({shown})"
