"""Prompts that a model writes for itself, so that training a drafter needs no data."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from redraft.engine.options import Options
from redraft.llm import LLM

SEEDS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
# Shares of the prompts. The rest are requests of any kind.
QUESTIONS, TRANSLATIONS, ON_PASSAGES = 0.24, 0.14, 0.16
TASKS_A_PASSAGE = 3
PASSAGE_TOKENS = 200
USER_TEXT = "\ue000"  # a private character, to find where the chat template puts a user's text


class PromptWriter:
    def __init__(self, llm: LLM, rng: np.random.Generator) -> None:
        self.llm, self.rng = llm, rng

    def write(self, count: int) -> list[list[int]]:
        """Token ids, ready to be answered. A model with no chat template gets documents to continue."""
        if not count or not self.llm.tokenizer.template:
            openings = self.pick("passages", count)
            return [self.llm.tokenizer.encode(text) for text in self.continued(openings, openings, 32)]
        questions, translations, on_passages = (
            int(count * share) for share in (QUESTIONS, TRANSLATIONS, ON_PASSAGES)
        )
        texts = self.on_passages(on_passages) + self.questions(questions) + self.translations(translations)
        texts += self.user_turns(self.pick("requests", count - len(texts)), 80)
        prompts = (self.llm.tokenizer.encode_chat(self.conversation(text)) for text in texts)
        return [prompt[-3 * self.llm.config.context // 4 :] for prompt in prompts]

    def conversation(self, text: str) -> list[dict[str, str]]:
        system = [
            {"role": "system", "content": each} for each in self.pick("systems", self.rng.random() < 0.1)
        ]
        return [*system, {"role": "user", "content": text}]

    def user_turns(self, openings: list[str], max_tokens: int, stop: tuple[str, ...] = ()) -> list[str]:
        """An instruction-tuned model that is left at the start of a user's turn writes one."""
        contexts = []
        for system, opening in zip(self.pick("systems", len(openings)), openings, strict=True):
            chat = [{"role": "system", "content": system}, {"role": "user", "content": USER_TEXT}]
            contexts.append(self.llm.tokenizer.render_chat(chat).partition(USER_TEXT)[0] + opening)
        return [_whole_sentences(text) for text in self.continued(contexts, openings, max_tokens, stop)]

    def questions(self, count: int) -> list[str]:
        return [text + "?" for text in self.user_turns(self.pick("questions", count), 20, ("?", "\n"))]

    def translations(self, count: int) -> list[str]:
        foreign = [(language, each) for language, openings in SEEDS["sentences"].items() for each in openings]
        chosen = [foreign[index] for index in self.rng.integers(len(foreign), size=count)]
        into_english = self.rng.random(count) < 0.8
        english = self.pick("passages", count)
        openings = [
            own if into else other
            for (_, own), other, into in zip(chosen, english, into_english, strict=True)
        ]
        sentences = self.continued(openings, openings, 48, (". ", "\n"))
        tasks = []
        for (language, _), into, sentence in zip(chosen, into_english, sentences, strict=True):
            source, target = (language, "English") if into else ("English", language)
            tasks.append(self.pick("translations", 1)[0].format(sentence, source=source, target=target))
        return tasks

    def on_passages(self, count: int) -> list[str]:
        """Summaries, extraction and questions. A passage serves several, since it is costly to write."""
        openings = self.pick("passages", -(-count // TASKS_A_PASSAGE))
        passages = [_whole_sentences(text) for text in self.continued(openings, openings, PASSAGE_TOKENS)]
        chosen = [passages[index % len(passages)] for index in range(count)]
        told, asked = chosen[: count // 2], chosen[count // 2 :]
        tasks = [
            task.format(text) for task, text in zip(self.pick("before_passage", len(told)), told, strict=True)
        ]

        starts = [each.split()[0] for each in self.pick("questions", len(asked))]
        quizzes = [f"{text}\n\nQuestion: {start}" for text, start in zip(asked, starts, strict=True)]
        for text, question in zip(asked, self.continued(quizzes, starts, 24, ("?", "\n")), strict=True):
            # As with retrieval, some of the text is beside the point.
            others = self.rng.choice(len(passages), self.rng.choice(3, p=[0.5, 0.35, 0.15]))
            documents = "\n".join(self.rng.permutation([text, *(passages[index] for index in others)]))
            tasks.append(self.pick("with_question", 1)[0].format(documents, question + "?"))
        return tasks

    def pick(self, seeds: str, count: int) -> list[str]:
        return [SEEDS[seeds][index] for index in self.rng.integers(len(SEEDS[seeds]), size=int(count))]

    def continued(
        self, contexts: Sequence[str], openings: Sequence[str], max_tokens: int, stop: tuple[str, ...] = ()
    ) -> list[str]:
        """Each opening, with which its context ends, and what the model samples after it."""
        max_tokens = min(max_tokens, self.llm.config.context // 4)
        prompts = [
            self.llm.tokenizer.encode(text)[max_tokens - self.llm.config.context :] for text in contexts
        ]
        requests = (
            self.llm.request(
                prompt, Options(max_tokens, stop=stop, temperature=0.9, top_p=0.97, seed=int(seed))
            )
            for prompt, seed in zip(prompts, self.rng.integers(2**62, size=len(prompts)), strict=True)
        )
        results = dict(self.llm.run(requests))
        return [(opening + results[index].text).strip() for index, opening in enumerate(openings)]


def _whole_sentences(text: str) -> str:
    """Less a last one that was cut off, unless it is the only one."""
    whole = re.match(r".*[.?!`\"](?=\s|$)", text, re.DOTALL)
    return whole[0] if whole else text
