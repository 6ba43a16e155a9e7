"""A health check for a checkpoint that has never been tried here."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.evaluation.denoising import logits_at, noise
from redraft.evaluation.word_problems import problems
from redraft.llm import LLM

SAMPLES = 4
MAX_TOKENS = 64
NOISE = 0.15
Text = tuple[list[int], list[int]]  # (prompt, reply)


class Finding(NamedTuple):
    name: str
    detail: str
    healthy: bool = True


def check(llm: LLM) -> Iterator[Finding]:
    """The texts are word problems, which are ordinary English, and which the embedded model knows."""
    config, tokenizer = llm.config, llm.tokenizer
    traits = {
        "logits shifted": config.shift,
        "after causal text": config.causal_context,
        "seeded": config.seeded,
    }
    blocks = ", ".join([f"blocks of {config.block_size}", *(name for name, holds in traits.items() if holds)])
    yield Finding("model", f"{config.attention} attention, {blocks}; decoder {llm.decoder}")
    hello = [{"role": "user", "content": "Hello"}]
    yield Finding("template", repr(tokenizer.render_chat(hello)) if tokenizer.template else "none; use --raw")
    named = [
        f"{index} {tokenizer.backend.id_to_token(index)!r}"
        for index in (config.mask_id or 0, *llm.checkpoint.stop_ids)
    ]
    no_mask = "none: its noise is random tokens" if config.uniform_noise else "none: it is autoregressive"
    yield Finding("mask", no_mask if config.mask_id is None else named[0])
    yield Finding("stops", ", ".join(named[1:]))

    max_tokens = min(MAX_TOKENS, config.context // 2)
    room = config.context - max_tokens
    texts = [
        (_prompt(llm, each.question)[-room:], tokenizer.encode_reply(each.solution)[:max_tokens])
        for each in islice(problems("validation"), SAMPLES)
    ]
    yield _masked_loss(llm, texts)
    prompts = [prompt for prompt, _ in texts]
    settings = {"decoder": llm.decoder if config.uniform_noise else "threshold", "max_tokens": max_tokens}
    cached = llm.generate(prompts, **settings)
    yield Finding("answer", repr(cached[0].text))
    same = sum(
        a.text == b.text for a, b in zip(cached, llm.generate(prompts, cache="none", **settings), strict=True)
    )
    exact = config.attention == "block_causal"
    why = "only rounding may part them" if exact else "this model's cache is approximate"
    must_agree = (
        exact and llm.dtype == torch.float32 and not (llm.quantize or llm.checkpoint.stored_as.prequantized)
    )
    yield Finding(
        "cache",
        f"{same} of {SAMPLES} answers equal the uncached ones; {why}",
        same == SAMPLES or not must_agree,
    )
    if config.block_size > 1 and not config.uniform_noise:
        yield _revision(
            llm, [(prompt, result.token_ids) for prompt, result in zip(prompts, cached, strict=True)]
        )


def _prompt(llm: LLM, question: str) -> list[int]:
    if llm.tokenizer.template:
        return llm.tokenizer.encode_chat([{"role": "user", "content": question}])
    return llm.tokenizer.encode(question + "\n")


def _masked_loss(llm: LLM, texts: list[Text]) -> Finding:
    """A wrong mask id, shift or attention leaves the loss near that of a blind guess."""
    logits, targets, noised = _under_noise(llm, texts, random_tokens=False)
    loss, blind = F.cross_entropy(logits[noised], targets[noised]).item(), math.log(llm.config.vocab_size)
    kind = "noised" if llm.config.uniform_noise else "masked"
    return Finding(
        "loss", f"{loss:.2f} nats on {kind} text; a blind guess gives {blind:.2f}", loss < blind / 2
    )


def _revision(llm: LLM, answers: list[Text]) -> Finding:
    """SPD overwrites every token at every step, so right ones must survive and wrong ones must not."""
    logits, targets, noised = _under_noise(llm, answers, random_tokens=True)
    right = (logits.argmax(dim=-1) == targets).float()
    kept, repaired = right[~noised].mean().item(), right[noised].mean().item()
    revises = kept >= 0.95 and repaired >= 0.5
    verdict = "spd and redraft should be safe" if revises else "do not use spd or redraft"
    detail = f"keeps {kept:.0%} of its own tokens and repairs {repaired:.0%} of planted errors; {verdict}"
    return Finding("revision", detail, revises or llm.decoder.name not in ("spd", "redraft"))


def _under_noise(llm: LLM, texts: list[Text], random_tokens: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The replies' logits, their true tokens, and which of them were replaced."""
    config, rng, parts = llm.config, np.random.default_rng(0), []
    for prompt, reply in texts:
        reply = reply[: config.block_size] if config.causal_context else reply  # only one block is open
        positions = np.arange(len(reply)) + len(prompt)
        noised = rng.random(len(reply)) < NOISE
        wrong = (
            rng.integers(config.vocab_size, size=len(reply))
            if random_tokens
            else noise(config, len(reply), rng)
        )
        shown = reply if config.shift and config.block_size == 1 else np.where(noised, wrong, reply).tolist()
        logits = logits_at(llm, np.array(prompt + shown), positions, open_from=len(prompt))
        parts.append((logits, torch.tensor(reply, dtype=torch.long), torch.from_numpy(noised)))
    logits, targets, replaced = (torch.cat(column) for column in zip(*parts, strict=True))
    return logits, targets, replaced
