"""Answers a file's worth of prompts through the batching engine."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from redraft.engine.options import Options
from redraft.engine.request import Result
from redraft.llm import LLM, Prompt
from redraft.models.weights import shard_names
from redraft.rows import Row

if TYPE_CHECKING:
    from redraft.cluster import Cluster


class Job:
    """Checks every row before any is decoded, so that a bad one at the end wastes no work."""

    def __init__(
        self, llm: "LLM | Cluster", rows: Sequence[Row], prompt_of: Callable[[Row], Prompt], options: Options
    ) -> None:
        self.llm, self.rows, self.options = llm, rows, options
        self.prompts = []
        for row in rows:
            with row.blamed():
                self.prompts.append(llm.encode(prompt_of(row), options))

    def identity(self) -> object:
        """All that decides the results."""
        llm, options = self.llm, self.options
        settings = asdict(options) | {"decoder": str(options.decoder or llm.decoder)}
        folder = llm.checkpoint.folder.resolve()
        weights = [(name, (folder / name).stat().st_mtime_ns) for name in shard_names(folder)]
        model = [folder, weights, llm.checkpoint.record, llm.config, llm.dtype, llm.quantize]
        return [model, settings, self.prompts, [row.fields for row in self.rows]]

    def results(
        self, done: Container[int] = (), options: Options | None = None
    ) -> Iterator[tuple[int, Result]]:
        """(row index, result) as each finishes. `options` may differ from the job's in their decoder."""
        todo = [index for index in range(len(self.rows)) if index not in done]
        for at, result in self.llm.answer([self.prompts[index] for index in todo], options or self.options):
            yield todo[at], result
