"""A diffusion model's predictions for a noised text, outside any request."""

from operator import methodcaller

import numpy as np
from torch import Tensor

from redraft.decoding.canvas import Canvas, Ints
from redraft.decoding.decoder import Read
from redraft.decoding.grid import CAUSAL
from redraft.decoding.spans import block_causal_span
from redraft.engine.pages import pages_for
from redraft.llm import LLM
from redraft.models.config import ModelConfig
from redraft.runner.packing import open_rows, pack, pack_text


def noise(config: ModelConfig, count: int, rng: np.random.Generator) -> Ints:
    """What stands at positions that are yet to be written."""
    if config.uniform_noise:
        return rng.integers(config.vocab_size, size=count)
    return np.full(count, config.mask_id or 0)


def logits_at(llm: LLM, text: Ints, positions: Ints, open_from: int | None = None) -> Tensor:
    """[positions, vocab]. The other rows' logits, which would cost far more, are never made.

    On a model whose finished text is causal, the block being filled runs from `open_from` to the end.
    Without one, each position is predicted from the text before it.
    """
    config, ids = llm.config, text.tolist()
    if config.causal_context and open_from is not None:
        canvas = Canvas(ids, len(ids), CAUSAL, 0)
        read = Read(range(open_from, len(ids)), positions, attention="open")
        span = block_causal_span(canvas, read, "none", shift=False)
        step = pack([canvas], [span], [range(pages_for(len(ids)))])._replace(open=open_rows([span]))
    else:
        step = pack_text(ids, config)._replace(rows=positions - (config.shift or config.causal_context))
    return llm.engine.runner.apply(methodcaller("logits", step))
