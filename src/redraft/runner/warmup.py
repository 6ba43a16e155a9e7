"""Puts the fast path on trial against the reference, since no two cards are alike."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from redraft.decoding.canvas import Canvas, Floats
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.spans import Span
from redraft.engine.pages import pages_for
from redraft.kernels.sampling import Reduced
from redraft.models.config import ModelConfig
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import PackedStep, open_rows, pack
from redraft.runner.self_conditioning import Conditioning

if TYPE_CHECKING:
    from redraft.runner.triton_runner import TritonRunner

log = logging.getLogger(__name__)

# The typical row's relative error. Rounding alone stays well below these; a wrong kernel gives about 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
EIGHT_BIT_TOLERANCE = 0.3
# (text, positions fed, rows scored): one for each range of sizes that has its own kernels or tiles.
# The last reads keys that the one before it wrote, and enough of them to be split.
TRIALS = ((29, 29, 29), (61, 61, 29), (125, 125, 125), (509, 509, 189), (509, 29, 29))


def fastest_runner(reference: ModelRunner) -> ModelRunner:
    attempts = {False: "plain PyTorch is used"}
    if _is_quantized(reference) and reference.pool.dtype != torch.float32:
        attempts = {True: "it is tried without 8-bit activations"} | attempts
    for eight_bit, instead in attempts.items():
        try:
            return _tried(reference, eight_bit)
        except Exception as error:  # whatever a driver or compiler may raise, the reference still runs
            cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
            log.warning("the fast GPU path failed its check (%s), so %s", cause, instead)
    return reference


def _is_quantized(runner: ModelRunner) -> bool:
    return any(getattr(module, "quantized", False) for module in runner.model.modules())


@torch.inference_mode()
def _tried(reference: ModelRunner, eight_bit: bool) -> ModelRunner:
    from redraft.runner.triton_runner import TritonRunner  # needs Triton

    fused, config = TritonRunner(reference.model, reference.pool, eight_bit=eight_bit), reference.model.config
    longest = min(reference.kv_tokens, config.context)
    for sizes in dict.fromkeys(tuple(min(size, longest) for size in trial) for trial in TRIALS):
        step = trial_step(config, *sizes)
        if fused.graph_memory:
            check_replays(fused, step)
        _compare(fused, reference, step)
    return fused


def check_replays(fused: "TritonRunner", step: PackedStep) -> None:
    """Captures the step's graph from other tokens, which must give the very same result after it as before.

    A kernel that overtakes another reads what the last step left, which only a change of input can show.
    """
    other = step._replace(tokens=step.tokens[::-1].copy())
    results = [_run(fused, each)[0].clone() for each in (other, step, other)]
    if not torch.equal(results[0], results[2]):
        raise ArithmeticError("a step's result depends on the step before")


def _run(fused: "TritonRunner", step: PackedStep) -> tuple[Tensor, Floats]:
    _give_soft_embeddings(fused, step)
    reduced, hidden = fused.run(step)
    return hidden, reduced


def _compare(fused: "TritonRunner", reference: ModelRunner, step: PackedStep) -> None:
    hidden, reduced = _run(fused, step)
    _give_soft_embeddings(reference, step)
    hidden, rounded = hidden.float(), fused.products.narrows(len(step.tokens))
    tolerance = EIGHT_BIT_TOLERANCE if rounded else TOLERANCE[fused.dtype]
    _check_close("hidden states", hidden, reference.hidden(step), tolerance)
    if not fused.model.scores:
        return
    # From the same hidden states, a near tie may still fall the other way.
    soft = torch.zeros_like(hidden) if step.conditioning else None
    expected = reference.reduce(hidden, step.sampling, False, None, step.tempering, soft)
    tokens, confidences = [Reduced.TOKEN, Reduced.TOP_TOKEN], [Reduced.CONFIDENCE, Reduced.TOP_CONFIDENCE]
    agreeing = reduced[tokens] == expected[tokens]
    agreeing &= np.isclose(reduced[confidences], expected[confidences], rtol=0.5 if rounded else 0.1)
    if agreeing.mean() < (0.5 if rounded else 0.75):
        raise ArithmeticError(f"only {agreeing.mean():.0%} of predictions agree")
    if soft is not None and step.conditioning:
        rows = step.conditioning.made
        ours = fused.soft_embeddings.show(step.conditioning._replace(shown=rows), soft.clone())
        _check_close("soft embeddings", ours[rows[0]], soft[rows[0]], tolerance)


def _check_close(name: str, ours: Tensor, expected: Tensor, tolerance: float) -> None:
    error = ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.75).item()
    if not error <= tolerance:
        raise ArithmeticError(f"{name} differ by {error:.2%}")


def _give_soft_embeddings(runner: ModelRunner, step: PackedStep) -> None:
    """The same ones each time, as if from an earlier step."""
    if step.conditioning:
        shape = len(step.rows), runner.model.config.hidden_size
        soft = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        runner.soft_embeddings.keep(step.conditioning, soft.to(runner.device))


def trial_step(config: ModelConfig, length: int, fed: int, scored: int) -> PackedStep:
    """The end of a random text, with some tokens soft and some sampled, and a few slots of padding.

    It is in blocks of 8, or causal with an open window if the model's text is.
    """
    rng, positions = np.random.default_rng(0), np.arange(length - fed, length)
    grid = CAUSAL if config.causal_context else BlockGrid(8, 0)
    canvas = Canvas(rng.integers(config.vocab_size, size=length).tolist(), length, grid, 0)
    if config.mask_id is not None:
        canvas.beliefs[::3] = 0.6
    span = Span(length - fed, length, grid.end(positions).clip(max=length), positions[-scored:], grid=grid)
    window = (scored + 1) // 2
    if config.causal_context:
        span = span._replace(open_from=length - window)
        span.visible[-window:] = length
    rows = np.arange(scored)
    step = pack([canvas], [span], [range(pages_for(length))[::-1]])._replace(
        sampling=np.stack([rows % 2, np.full(scored, 0.9), rows % 3 * 20, rows * 1000]).astype(np.float32),
        tempering=np.where(rows % 4, 1, 0.7).astype(np.float32),
        open=open_rows([span]),
        adapted=open_rows([span]) if config.draft_adapter else None,
    )
    conditioning = Conditioning(
        {0: slice(fed - window, fed)}, {0: slice(scored - window, scored)}, frozenset([0])
    )
    return step._replace(conditioning=conditioning) if config.self_conditioning_width else step
