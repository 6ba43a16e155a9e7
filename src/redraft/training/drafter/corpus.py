"""The target's answers, kept with the states that it computed for them, so that training need not run it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from redraft.decoding.canvas import Ints
from redraft.decoding.copying import loop_start
from redraft.engine.options import Options
from redraft.engine.request import Request
from redraft.errors import RedraftError, require
from redraft.llm import LLM
from redraft.runner.model_runner import ModelRunner
from redraft.utils.files import replacing

CORPUS_VERSION = "1"
SAMPLED_EVERY = 8  # the other answers are greedy


class Answer(NamedTuple):
    tokens: Ints  # the prompt and the answer, with its end token if it has one
    prompt_length: int
    kv: Tensor  # [layers, 2, tokens - 1, kv_heads, head_dim]
    states: Tensor  # [the answer's tokens, hidden]: the final hidden state that predicted each


def write_answers(
    llm: LLM, prompts: Sequence[list[int]], max_tokens: int, layers: Sequence[int]
) -> Iterator[Answer]:
    """As each finishes. An answer that falls into a loop is cut where that begins."""
    runner = llm.engine.runner
    assert isinstance(runner, ModelRunner)
    runner.keep_states()
    states = runner.states
    assert states is not None
    kept: dict[Request, list[Tensor]] = {}
    for index, prompt in enumerate(prompts):
        options = Options(
            min(max_tokens, llm.config.context - len(prompt)),
            decoder="autoregressive",
            temperature=0.0 if index % SAMPLED_EVERY else 0.7,
            seed=index,
        )
        request = llm.request(prompt, options)
        kept[request] = []
        llm.engine.add(request)
    while kept:
        for request in llm.engine.step():
            kept[request].append(states[request].bfloat16())
            if request.done:
                request.result()  # raises its error, if it failed
                canvas = request.canvas
                length = canvas.prompt_length + loop_start(canvas.tokens[canvas.prompt_length : canvas.final])
                # Its pages are free now, but nothing writes to them before the next step.
                kv = torch.stack([runner.pool.read(layer, request.pages, length - 1) for layer in layers])
                own = torch.cat(kept.pop(request))[: length - canvas.prompt_length]
                yield Answer(canvas.tokens[:length], canvas.prompt_length, kv.bfloat16().cpu(), own.cpu())


def save_shard(path: Path, answers: Sequence[Answer], layers: Sequence[int]) -> None:
    tensors = {
        "tokens": torch.from_numpy(np.concatenate([answer.tokens for answer in answers])),
        "lengths": torch.tensor([(len(answer.tokens), answer.prompt_length) for answer in answers]),
        "states": torch.cat([answer.states for answer in answers]),
    }
    for index, layer in enumerate(layers):
        tensors[f"kv.{layer}"] = torch.cat([answer.kv[index].transpose(0, 1) for answer in answers])
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata={"format_version": CORPUS_VERSION})
        except SafetensorError as error:
            raise RedraftError(
                f"cannot write {path} ({error}); make room, and the same command carries on"
            ) from None


class Corpus:
    """The shards' answers. Only their tokens are held in memory."""

    def __init__(self, shards: Sequence[Path], layers: Sequence[int]) -> None:
        self.layers = layers
        self.tokens: list[Ints] = []
        self.prompt_lengths: list[int] = []
        self._places: list[
            tuple[safe_open, int, int]
        ] = []  # the shard, and where its KV and its states begin
        for path in shards:
            try:
                shard = safe_open(path, "pt")
            except SafetensorError:
                raise RedraftError(
                    f"{path} is damaged; delete it, and the same command writes it again"
                ) from None
            require(
                shard.metadata()["format_version"] == CORPUS_VERSION, f"a later Redraft wrote {path}; upgrade"
            )
            lengths, prompt_lengths = shard.get_tensor("lengths").numpy().T
            self.tokens += np.split(shard.get_tensor("tokens").numpy().copy(), lengths.cumsum()[:-1])
            self.prompt_lengths += prompt_lengths.tolist()
            kv_starts, state_starts = (
                accumulate(sizes[:-1].tolist(), initial=0)
                for sizes in (lengths - 1, lengths - prompt_lengths)
            )
            self._places += [(shard, *starts) for starts in zip(kv_starts, state_starts, strict=True)]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> Answer:
        tokens, prompt_length = self.tokens[index], self.prompt_lengths[index]
        shard, kv_start, state_start = self._places[index]
        kv = [shard.get_slice(f"kv.{layer}")[kv_start : kv_start + len(tokens) - 1] for layer in self.layers]
        states = shard.get_slice("states")[state_start : state_start + len(tokens) - prompt_length]
        return Answer(tokens, prompt_length, torch.stack(kv).transpose(1, 2), states)

    def replies(self) -> list[Ints]:
        return [tokens[start:] for tokens, start in zip(self.tokens, self.prompt_lengths, strict=True)]
