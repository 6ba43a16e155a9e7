"""Answers a file's worth of prompts through the batching engine."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING

from redraft.decoding import parse_decoder
from redraft.engine.options import Options
from redraft.engine.request import Result
from redraft.identity import Identity, digest, model_identity, settings_identity
from redraft.llm import LLM, Prompt
from redraft.models.weights import shard_names
from redraft.rows import Row

if TYPE_CHECKING:
    from redraft.cluster import Cluster

# The fields that a version 1 journal's digest covers, in its order. They must never change.
VERSION_1_OPTIONS = (
    "max_tokens", "decoder", "cache", "refresh_every", "block_size", "stop", "suffix", "temperature", "top_p",
    "top_k", "seed", "ignore_eos", "trace",
)  # fmt: skip
VERSION_1_FIELDS = {
    "ModelConfig": "vocab_size hidden_size layers heads kv_heads head_dim mlp_width context norm_eps "
    "rope_theta rotary_dim rope_stretch qk_norm qkv_bias tied moe attention block_size grid shift mask_id",
    "MoEConfig": "layers experts top_k width shared_width scoring groups top_groups scale",
}


class Job:
    """Checks every row before any is decoded, so that a bad one at the end wastes no work."""

    def __init__(
        self, llm: "LLM | Cluster", rows: Sequence[Row], prompt_of: Callable[[Row], Prompt], options: Options
    ) -> None:
        self.llm, self.rows, self.options = llm, rows, options
        self.prompts, asked = [], []
        for row in rows:
            with row.blamed():
                asked.append(prompt_of(row))
                self.prompts.append(llm.encode(asked[-1], options))
        # Of the prompts as given: some templates write today's date into their tokens.
        self._prompts_digest = digest(asked)

    def identity(self) -> Identity:
        """All that decides the results."""
        llm, options = self.llm, self.options
        return (
            model_identity(llm.checkpoint)
            | {"dtype": str(llm.dtype).removeprefix("torch."), "quantize": llm.quantize}
            | settings_identity(options)
            | {"decoder": str(parse_decoder(options.decoder or llm.decoder))}
            | {"the rows": digest([row.fields for row in self.rows]), "the prompts": self._prompts_digest}
        )

    def version_1_identities(self) -> list[object]:
        """How Redraft 0.1.0 may have described this job, for `Journal` to resume its files."""
        llm, options = self.llm, self.options
        folder = llm.checkpoint.folder.resolve()
        weights = [(name, (folder / name).stat().st_mtime_ns) for name in shard_names(folder)]
        model = [folder, weights, llm.checkpoint.record, _version_1_repr(llm.config), llm.dtype, llm.quantize]
        if settings_identity(options, ignoring=VERSION_1_OPTIONS):
            return []
        decoders = [options.decoder or llm.decoder]
        if llm.config.mask_id is None:  # every decoder gives an autoregressive model's own text
            decoders.append(parse_decoder("threshold:threshold=0.9"))
        settings = {name: getattr(options, name) for name in VERSION_1_OPTIONS}
        return [
            [model, settings | {"decoder": str(decoder)}, self.prompts, [row.fields for row in self.rows]]
            for decoder in decoders
        ]

    def results(
        self, done: Container[int] = (), options: Options | None = None
    ) -> Iterator[tuple[int, Result]]:
        """(row index, result) as each finishes. `options` may differ from the job's in their decoder."""
        todo = [index for index in range(len(self.rows)) if index not in done]
        for at, result in self.llm.answer([self.prompts[index] for index in todo], options or self.options):
            yield todo[at], result


def _version_1_repr(value: object) -> str:
    if (names := VERSION_1_FIELDS.get(type(value).__name__)) is None:
        return repr(value)
    shown = ", ".join(f"{name}={_version_1_repr(getattr(value, name))}" for name in names.split())
    return f"{type(value).__name__}({shown})"
