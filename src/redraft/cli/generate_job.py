"""The rows of `redraft generate`, each answered `n` times, and as a chat where it is one."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from redraft.batch.job import BatchJob
from redraft.data.rows import Row
from redraft.engine.options import CHAT_OPTIONS, Options
from redraft.engine.prompt import ChatIds, Prompt
from redraft.engine.result import Result
from redraft.llm import LLM


class GenerateJob(BatchJob):
    def __init__(
        self, llm: LLM, rows: Sequence[Row], prompt_of: Callable[[Row], Prompt], options: Options
    ) -> None:
        plain = replace(
            options, tools=(), tool_choice=None, chat_template_kwargs=None, continue_final_message=False
        )
        super().__init__(llm, [row for row in rows for _ in range(options.n)], prompt_of, plain)
        self.options = options
        for index, row in enumerate(self.rows):
            with row.blamed():
                self.prompts[index] = self._as_chat(llm, row, prompt_of(row), self.prompts[index])

    def results(
        self, done: Container[int] = (), options: Options | None = None
    ) -> Iterator[tuple[int, Result]]:
        options = options or self.options
        for sample in range(options.n):
            todo = [index for index in range(sample, len(self.rows), options.n) if index not in done]
            for at, result in self.llm.answer(
                [self.prompts[index] for index in todo], options.sample(sample)
            ):
                yield todo[at], result

    def _as_chat(self, llm: LLM, row: Row, asked: Prompt, ids: list[int]) -> list[int]:
        options = self.options
        if row.token_ids():
            return llm.encode(ids, options)  # which refuses options that need a conversation
        if not any(getattr(options, name) for name in CHAT_OPTIONS):
            return ids if isinstance(asked, str) else ChatIds(ids)
        if options.continue_final_message and not isinstance(asked, str):
            asked = row.conversation.messages
        arguments = row.conversation.template_arguments | dict(options.chat_template_kwargs or {})
        return llm.encode(asked, replace(options, chat_template_kwargs=arguments))
