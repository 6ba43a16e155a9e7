"""Logits to a token and a confidence for each row: first by stretches of the vocabulary, then over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.kernels.gpu.dependent_launch import launch_options, wait_for_previous_kernel
from redraft.kernels.sampling import Reduced, Sampling, gumbel_table

STRETCH = 4096
TOKEN, CONFIDENCE, TOP_TOKEN, TOP_CONFIDENCE, ENTROPY, MARGIN = (tl.constexpr(row.value) for row in Reduced)


@triton.jit
def _read(logits, ids, mask_id, VOCAB: tl.constexpr):
    return tl.where(ids == mask_id, float("-inf"), tl.load(logits + ids, ids < VOCAB, float("-inf")))


@triton.jit
def _summarise(
    logits, temperings, summaries, mask_id,
    CAP: tl.constexpr, VOCAB: tl.constexpr, STRETCH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0), tl.program_id(1) * STRETCH
    logits, ids = logits + row.to(tl.int64) * VOCAB, first + tl.arange(0, STRETCH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x, tempering = _read(logits, ids, mask_id, VOCAB), tl.load(temperings + row)
    if (tempering != 1) | (CAP is not None):  # they are written back, so that later passes need not do this
        if CAP is not None:
            x = tl.where(x > float("-inf"), CAP * (2 * tl.sigmoid(2 * x / CAP) - 1), x)  # CAP * tanh(x / CAP)
        x /= tempering
        tl.store(logits + ids, x, ids < VOCAB)
    peak, at = tl.max(x, 0, return_indices=True)
    peak = tl.maximum(peak, -1e30)
    gaps = tl.maximum(x - peak, -1e30)
    summary = summaries + (row * tl.num_programs(1) + tl.program_id(1)) * 5
    tl.store(summary, peak)
    tl.store(summary + 1, (first + at).to(tl.float32))
    tl.store(summary + 2, tl.sum(tl.exp(gaps)))
    tl.store(summary + 3, tl.sum(tl.exp(gaps) * gaps))
    tl.store(summary + 4, tl.max(tl.where(tl.arange(0, STRETCH) == at, float("-inf"), x)))


@triton.jit
def _draw_above(logits, noise, floor, peak, temperature, mask_id, VOCAB: tl.constexpr, STRETCH: tl.constexpr):
    """Among the tokens whose logit exceeds `floor`: the Gumbel-max winner, their count and tempered mass."""
    lanes = tl.arange(0, STRETCH)
    best, winners = tl.full([STRETCH], float("-inf"), tl.float32), tl.zeros([STRETCH], tl.int32)
    count, mass = tl.zeros([STRETCH], tl.int32), tl.zeros([STRETCH], tl.float32)
    for first in range(0, VOCAB, STRETCH):
        x = _read(logits, first + lanes, mask_id, VOCAB)
        tempered = tl.where(x > floor, (x - peak) / temperature, float("-inf"))
        score = tempered + tl.load(noise + first + lanes, first + lanes < VOCAB, 0)
        winners, best = tl.where(score > best, first + lanes, winners), tl.maximum(score, best)
        count += (x > floor).to(tl.int32)
        mass += tl.exp(tempered)
    return tl.min(tl.where(best == tl.max(best), winners, VOCAB - 1)), tl.sum(count), tl.sum(mass)


@triton.jit(do_not_specialize=["out_stride"])
def _conclude(
    logits, summaries, temperatures, top_ps, top_ks, noise_offsets, noise, out, out_stride, mask_id,
    VOCAB: tl.constexpr, STRETCH: tl.constexpr, STRETCHES: tl.constexpr, BLOCK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    summary, inside = summaries + (row * STRETCHES + lanes) * 5, lanes < STRETCHES
    peaks, tops = tl.load(summary, inside, -1e30), tl.load(summary + 1, inside, -1).to(tl.int32)
    peak = tl.max(peaks)
    top = tl.min(tl.where(inside & (peaks == peak), tops, VOCAB - 1))
    masses, fades = tl.load(summary + 2, inside, 0), tl.exp(peaks - peak)
    total = tl.sum(masses * fades)
    mean_gap = tl.sum((tl.load(summary + 3, inside, 0) + masses * (peaks - peak)) * fades) / total
    second = tl.max(tl.where(tops == top, tl.load(summary + 4, inside, 0), peaks))

    logits += row.to(tl.int64) * VOCAB
    token, temperature = top, tl.load(temperatures + row)
    if temperature > 0:
        temperature = tl.maximum(temperature, 1e-20)
        own_noise, top_p, top_k = (
            noise + tl.load(noise_offsets + row).to(tl.int32),
            tl.load(top_ps + row),
            tl.load(top_ks + row),
        )
        token, _count, whole = _draw_above(
            logits, own_noise, float("-inf"), peak, temperature, mask_id, VOCAB, STRETCH
        )
        doubtful = (top_p < 1) | (top_k > 0)
        while doubtful:
            floor = tl.load(logits + token)
            rival, count, mass = _draw_above(
                logits, own_noise, floor, peak, temperature, mask_id, VOCAB, STRETCH
            )
            outside = ((top_p < 1) & (mass >= top_p * whole)) | ((top_k > 0) & (count >= top_k))
            doubtful = outside & (tl.load(logits + rival) > floor) & (count > 0)
            token = tl.where(doubtful, rival, token)

    out += row
    tl.store(out + TOKEN * out_stride, token.to(tl.float32))
    tl.store(out + CONFIDENCE * out_stride, tl.exp(tl.load(logits + token) - peak) / total)
    tl.store(out + TOP_TOKEN * out_stride, top.to(tl.float32))
    tl.store(out + TOP_CONFIDENCE * out_stride, 1 / total)
    tl.store(out + ENTROPY * out_stride, tl.log(total) - mean_gap)
    tl.store(out + MARGIN * out_stride, (1 - tl.exp(second - peak)) / total)


def reduce_logits(
    logits: Tensor, sampling: Sampling, mask_id: int | None, out: Tensor, tempering: Tensor, cap: float | None
) -> None:
    """`sampling.reduce_logits` with entropy and margin, which cost a GPU nothing, into `out`.

    First `logits` are put through `reference.soft_cap` and divided by each row's `tempering`, in place.
    """
    (rows, vocab), launch = logits.shape, launch_options(logits.device)
    stretches, banned = triton.cdiv(vocab, STRETCH), -1 if mask_id is None else mask_id
    summaries = logits.new_empty(rows, stretches, 5, dtype=torch.float32)
    _summarise[rows, stretches](logits, tempering, summaries, banned, cap, vocab, STRETCH, **launch)
    _conclude[(rows,)](
        logits, summaries, *sampling, gumbel_table(vocab, logits.device), out, out.stride(0), banned,
        vocab, STRETCH, stretches, triton.next_power_of_2(stretches), num_warps=16, **launch,
    )  # fmt: skip


@triton.jit
def _probabilities(
    logits, top_tokens, top_confidences, out, mask_id,
    VOCAB: tl.constexpr, STRETCH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    peak = tl.load(logits + row * VOCAB + tl.load(top_tokens + row).to(tl.int32))
    gaps = _read(logits + row * VOCAB, ids, mask_id, VOCAB) - peak
    tl.store(out + row * VOCAB + ids, tl.exp(gaps) * tl.load(top_confidences + row), ids < VOCAB)


def probabilities(logits: Tensor, reduced: Tensor, mask_id: int | None, dtype: torch.dtype) -> Tensor:
    """The softmax, in one pass over what `reduce_logits` has left in `logits` and `reduced`."""
    (rows, vocab), out = logits.shape, torch.empty_like(logits, dtype=dtype)
    _probabilities[rows, triton.cdiv(vocab, STRETCH)](
        logits, reduced[Reduced.TOP_TOKEN], reduced[Reduced.TOP_CONFIDENCE], out,
        -1 if mask_id is None else mask_id, vocab, STRETCH, **launch_options(logits.device),
    )  # fmt: skip
    return out
