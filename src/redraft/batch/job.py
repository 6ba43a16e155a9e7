"""Answers a file's worth of prompts through the batching engine."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, cast

from redraft.batch import version_1
from redraft.checkpoint.identity import model_identity
from redraft.checkpoint.tokenizer import Messages
from redraft.data.rows import Row
from redraft.decoding import parse_decoder
from redraft.engine.options import Options
from redraft.engine.prompt import Prompt
from redraft.engine.request import Result
from redraft.errors import RedraftError
from redraft.llm import LLM
from redraft.utils.identity import Identity, digest, settings_identity

if TYPE_CHECKING:
    from redraft.batch.cluster import Cluster


class BatchJob:
    """Checks every row before any is decoded, so that a bad one at the end wastes no work."""

    def __init__(
        self,
        llm: "LLM | Cluster",
        rows: Sequence[Row],
        prompt_of: Callable[[Row], Prompt],
        options: Options,
    ) -> None:
        self.llm, self.rows, self.options = llm, rows, options
        self.prompts: list[list[int]] = []
        self._asked: list[Prompt] = []
        for row in rows:
            with row.blamed():
                asked = prompt_of(row)
                self.prompts.append(llm.encode(self._ids_of(row, asked), options))
            self._asked.append(asked)
        self._version_1_prompts = cache(self._encode_as_version_1)

    def _ids_of(self, row: Row, asked: Prompt) -> list[int]:
        tokenizer, context = self.llm.checkpoint.tokenizer, self.llm.config.context
        if isinstance(asked, str):
            return tokenizer.encode(asked, context)
        if ids := row.token_ids():
            return ids
        return tokenizer.encode_chat(cast(Messages, asked), row.conversation.template_arguments, context)

    def identity(self) -> Identity:
        """All that decides the results."""
        llm, options = self.llm, self.options
        # Some templates write today's date into a prompt, and a job may well run past midnight.
        dated = "strftime_now" in (llm.checkpoint.tokenizer.template or "")
        return (
            model_identity(llm.checkpoint)
            | {"dtype": str(llm.dtype).removeprefix("torch."), "quantize": llm.quantize}
            | {"calibrate": llm.calibrate, "the adapter": llm.adapter_digest}
            | settings_identity(options, ignoring=("prefix_cache",))
            | {"decoder": str(parse_decoder(options.decoder or llm.decoder))}
            | {"the rows": digest([row.fields for row in self.rows])}
            | {"the prompts": digest(self._asked if dated else self.prompts)}
        )

    def results(
        self, done: Container[int] = (), options: Options | None = None
    ) -> Iterator[tuple[int, Result]]:
        """(row index, result) as each finishes. `options` may differ from the job's in their decoder."""
        todo = [index for index in range(len(self.rows)) if index not in done]
        for at, result in self.llm.answer([self.prompts[index] for index in todo], options or self.options):
            yield todo[at], result

    def version_1_identities(self, with_answer: bool = False) -> list[object]:
        """How Redraft 0.1.0 may have described this job. Its `generate` kept a row's answer in the prompt."""
        prompts = [] if self.llm.adapter_digest else self._version_1_prompts(with_answer)
        return version_1.describe_job(self.llm, self.options, prompts, self.rows) if prompts else []

    def asks_as_version_1(self, index: int, with_answer: bool = False) -> bool:
        """If not, the answer that Redraft 0.1.0 saved for this row is to another prompt."""
        return self._version_1_prompts(with_answer)[index] == self.prompts[index]

    def _encode_as_version_1(self, with_answer: bool) -> list[list[int]]:
        encoder, pairs = version_1.Encoder(self.llm.checkpoint), zip(self.rows, self._asked, strict=True)
        try:
            return [encoder.prompt(row, isinstance(asked, str), with_answer) for row, asked in pairs]
        except RedraftError:  # it refused these rows, so it never began this job
            return []
