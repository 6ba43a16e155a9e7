"""Puts the fast path on trial against the reference, since no two cards are alike."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch

from redraft.decoding.canvas import Canvas
from redraft.decoding.grid import BlockGrid
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for
from redraft.kernels.sampling import Reduced
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import PackedStep, pack

if TYPE_CHECKING:
    from redraft.runner.triton_runner import TritonRunner

log = logging.getLogger(__name__)

# The typical row's relative error. Rounding alone stays well below these; a wrong kernel gives about 1.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
TRIAL_LENGTHS = (29, 61, 125, 509)  # one for each range of sizes that has its own kernels or tiles


def fastest_runner(reference: ModelRunner) -> ModelRunner:
    try:
        return _tried(reference)
    except Exception as error:  # whatever a driver or compiler may raise, the reference still runs
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        log.warning("the fast GPU path failed its check (%s), so plain PyTorch is used", cause)
        return reference


@torch.inference_mode()
def _tried(reference: ModelRunner) -> ModelRunner:
    from redraft.runner.triton_runner import TritonRunner  # needs Triton

    fused = TritonRunner(reference.model, reference.pool)
    for length in sorted(
        {min(each, reference.kv_tokens, reference.model.config.context) for each in TRIAL_LENGTHS}
    ):
        _compare(fused, reference, _trial_step(reference, length))
    return fused


def _compare(fused: "TritonRunner", reference: ModelRunner, step: PackedStep) -> None:
    reduced, _ = fused.run(step)
    with fused.on_device():
        hidden = fused.forward(fused.stage(step))[: len(step.rows)].float()  # on the inputs just sent
    expected = reference.hidden(step)

    error = ((hidden - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75).item()
    if not error <= TOLERANCE[fused.dtype]:
        raise ArithmeticError(f"hidden states differ by {error:.2%}")
    if not fused.model.scores:
        return
    # From the same hidden states, a near tie may still fall the other way.
    expected_reduced = reference.reduce(hidden, step.sampling, with_entropy=False)
    tokens, confidences = [Reduced.TOKEN, Reduced.TOP_TOKEN], [Reduced.CONFIDENCE, Reduced.TOP_CONFIDENCE]
    agreeing = reduced[tokens] == expected_reduced[tokens]
    agreeing &= np.isclose(reduced[confidences], expected_reduced[confidences], rtol=0.1)
    if agreeing.mean() < 0.75:
        raise ArithmeticError(f"only {agreeing.mean():.0%} of predictions agree")


def _trial_step(runner: ModelRunner, length: int) -> PackedStep:
    """Random tokens in blocks of 8, some of them soft and some sampled, with a few slots of padding."""
    config, rng = runner.model.config, np.random.default_rng(0)
    grid, positions = BlockGrid(8, 0), np.arange(length)
    canvas = Canvas(rng.integers(config.vocab_size, size=length).tolist(), length, grid, 0)
    if config.mask_id is not None:
        canvas.beliefs[::3] = 0.6
    step = pack(
        [canvas],
        [Span(0, length, grid.end(positions).clip(max=length), positions, grid=grid)],
        [range(pages_for(length))[::-1]],
    )
    sampling = np.stack([positions % 2, np.full(length, 0.9), positions % 3 * 20, positions * 1000])
    return step._replace(sampling=sampling.astype(np.float32))
