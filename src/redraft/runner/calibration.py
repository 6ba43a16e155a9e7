"""The text that int4 is calibrated on, which the model writes itself, and the one forward over it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.decoding import parse_decoder
from redraft.engine.engine import Engine
from redraft.engine.options import Options
from redraft.engine.pages import pages_for
from redraft.engine.request import Request
from redraft.kernels import PAGE
from redraft.models.config import ModelConfig
from redraft.models.transformer import Transformer
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import PackedStep, pack_text

Text = tuple[list[int], list[int]]  # a prompt, and what the model wrote after it

# Many kinds of text matter far more than much of it.
PROMPTS = Path(__file__).with_name("calibration_prompts.txt").read_text(encoding="utf-8").splitlines()
WRITTEN_TOKENS = 96


def own_texts(checkpoint: Checkpoint, engine: Engine) -> list[Text]:
    """The model goes on from each prompt as raw text, and replies to it in a chat if it can."""
    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    chats = [
        tokenizer.encode_chat([{"role": "user", "content": text}]) for text in PROMPTS if tokenizer.template
    ]
    raw = [tokenizer.encode(f"{text}\n") for text in PROMPTS]
    prompts = [ids[-config.context // 2 :] for ids in raw + (chats or raw)]
    decoder, length = parse_decoder(checkpoint.default_decoder), min(WRITTEN_TOKENS, config.context // 4)
    options = Options(max_tokens=length, temperature=1, min_p=0.02, ignore_eos=config.autoregressive)
    requests = [
        Request(ids, replace(options, seed=seed), checkpoint, decoder) for seed, ids in enumerate(prompts)
    ]
    for request in requests:
        engine.add(request)
    while not all(request.done for request in requests):
        engine.step()
    return [(ids, list(request.result().token_ids)) for ids, request in zip(prompts, requests, strict=True)]


def run_texts(model: Transformer, texts: Sequence[Text], device: torch.device) -> None:
    """All in one forward, so that each linear module is called once, with all that it is to be fitted to."""
    rng = np.random.default_rng(0)
    steps = [pack_text(_noised(text, model.config, rng), model.config) for text in texts]
    ends = np.cumsum([pages_for(len(step.tokens)) for step in steps])
    tokens, beliefs, positions = (
        np.concatenate([getattr(step, name) for step in steps]) for name in ("tokens", "beliefs", "positions")
    )
    pages = [range(end - len(step.pages[0]), end) for step, end in zip(steps, ends, strict=True)]
    joined = PackedStep(
        [step.spans[0] for step in steps], pages, tokens, beliefs, positions, np.arange(len(tokens))
    )
    ModelRunner(model, _PassingPool(model.config, int(ends[-1]) * PAGE, device)).hidden(joined)


def _noised(text: Text, config: ModelConfig, rng: np.random.Generator) -> list[int]:
    """A diffusion model mostly sees finished text, and then a stretch that is partly noise."""
    prompt, written = text[0], np.array(text[1], np.int64)
    if not config.autoregressive:
        noisy = (np.arange(len(written)) >= rng.uniform(0, len(written))) & (
            rng.random(len(written)) < rng.random()
        )
        noise = (
            rng.integers(config.vocab_size, size=len(written)) if config.mask_id is None else config.mask_id
        )
        written = np.where(noisy, noise, written)
    return prompt + written.tolist()


class _PassingPool(KVPool):
    """For a single forward, in which each layer may write over the keys and values of those before it."""

    def __init__(self, config: ModelConfig, tokens: int, device: torch.device) -> None:
        distinct = tuple(set(config.layer_specs))
        super().__init__(replace(config, custom_layers=distinct), tokens, device, torch.float32)
        self.layers = [self.layers[distinct.index(spec)] for spec in config.layer_specs]
