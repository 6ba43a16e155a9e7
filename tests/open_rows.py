"""Runs one open window after causal text, on any back end."""

import numpy as np
import torch

from redraft.decoding.canvas import Canvas
from redraft.decoding.grid import CAUSAL
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for
from redraft.runner.packing import open_rows, pack
from redraft.runner.self_conditioning import Conditioning


@torch.inference_mode()
def open_logits(llm, context, window, previous_logits=None, adapter=False):
    """Of `window`'s rows, after causal `context`."""
    runner, ids, first = llm.engine.runner, [*context.tolist(), *window.tolist()], len(context)
    positions = np.arange(len(ids))
    visible = np.where(positions < first, positions + 1, len(ids))
    span = Span(0, len(ids), visible, positions[first:], grid=CAUSAL, open_from=first)
    step = pack([Canvas(ids, len(ids), CAUSAL, 0)], [span], [range(pages_for(len(ids)))])
    step = step._replace(open=open_rows([span]), adapted=open_rows([span]) if adapter else None)
    if previous_logits is not None:
        conditioning = Conditioning({0: slice(first, len(ids))}, {0: slice(None)}, frozenset([0]))
        soft = runner.ops.soft_embed(runner.model.embedding, previous_logits.to(llm.device).softmax(dim=-1))
        runner.soft_embeddings.keep(conditioning, soft)
        step = step._replace(conditioning=conditioning)
    llm.reset_prefix_cache()
    return runner.model.logits(runner.run(step)[1]).cpu()
