"""Has the target write a run's corpus, a shard at a time, so that an interrupted run loses at most one."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from rich.progress import Progress as ProgressBar

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.data.rows import Columns, read_conversations
from redraft.errors import require
from redraft.llm import LLM
from redraft.training.drafter.corpus import CORPUS_VERSION, save_shard, write_answers
from redraft.training.drafter.prompts import PromptWriter
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.parallel_context import ParallelContext
from redraft.utils.files import locked, read_json, write_json
from redraft.utils.identity import Identity, as_stored, differences

IDENTITY_FILE = "corpus.json"
SHARD_PROMPTS = 640
BATCH = {"cpu": 96, "mps": 96, "cuda": 512}


def read_prompts(recipe: DrafterRecipe, target: Checkpoint) -> list[list[int]]:
    """A row's own answer is of no use: a drafter must learn what the target would say."""
    prompts, tokenizer, context = [], target.tokenizer, target.config.context
    for row in read_conversations(recipe.data, Columns(recipe.prompt_column)) if recipe.data else []:
        with row.blamed():
            if tokenizer.template and row.conversation.text is None:
                ids = tokenizer.encode_chat(row.question(), row.conversation.template_arguments, context)
            else:
                ids = tokenizer.encode(row.conversation.text or row.plain_prompt(), context)
            require(len(ids) < context, f"the prompt fills the model's context of {context}; shorten it")
        prompts.append(ids)
    return prompts


def write_corpus(
    recipe: DrafterRecipe,
    prompts: Sequence[list[int]],
    layers: Sequence[int],
    identity: Identity,
    parallel: ParallelContext,
    bar: ProgressBar,
) -> list[Path]:
    """Returns all the shards. The processes share out those that are missing."""
    folder = Path(recipe.corpus or Path(recipe.output, "corpus"))
    total = len(prompts) + recipe.prompts_to_write
    count = max(-(-total // SHARD_PROMPTS), 1)
    shards = [folder / f"{number:05}.safetensors" for number in range(count)]
    with ExitStack() as held:
        missing = [number for number, path in enumerate(shards) if not path.exists()]
        with parallel.leader_only() as leads:
            if leads and missing:
                held.enter_context(locked(folder / IDENTITY_FILE, shown_as=folder))
            if leads:
                _claim(folder, identity)
        if own := missing[parallel.rank :: parallel.size]:
            llm = LLM(
                recipe.model,
                revision=recipe.revision,
                device=parallel.device,
                quantize=recipe.quantize,
                drafter=None,
                max_batch=BATCH[parallel.device.type],
            )
            with bar:
                task = bar.add_task("", total=total * len(own) // count)
                for number in own:
                    bar.update(task, description="writing prompts")
                    writer = PromptWriter(llm, np.random.default_rng([recipe.seed, number]))
                    written = writer.write(len(_share(range(recipe.prompts_to_write), number, count)))
                    answers = []
                    for answer in write_answers(
                        llm, [*written, *_share(prompts, number, count)], recipe.answer_tokens, layers
                    ):
                        answers.append(answer)
                        bar.update(task, advance=1, description="answering prompts")
                    save_shard(shards[number], answers, layers)
                bar.remove_task(task)
            llm.close()  # training needs its memory
        parallel.any(False)  # waits for the others
    return shards


def _share(items: Sequence, number: int, count: int) -> Sequence:
    return items[len(items) * number // count : len(items) * (number + 1) // count]


def _claim(folder: Path, identity: Identity) -> None:
    if stored := read_json(folder / IDENTITY_FILE):
        require(
            stored.get("format_version") == int(CORPUS_VERSION), f"a later Redraft wrote {folder}; upgrade"
        )
        changed = ", ".join(name.removeprefix("the ") for name in differences(stored["identity"], identity))
        require(not changed, f"{folder} holds a corpus with other {changed}; choose another output")
    else:
        require(
            not any(folder.glob("[!.]*")), f"{folder} already holds something else; choose another corpus"
        )
        write_json(
            folder / IDENTITY_FILE, {"format_version": int(CORPUS_VERSION), "identity": as_stored(identity)}
        )
