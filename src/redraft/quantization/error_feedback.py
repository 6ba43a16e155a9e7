"""GPTQ (Frantar et al., 2022): each column's rounding error is offset in the columns still to be rounded."""

import torch
from torch import Tensor

from redraft.kernels.quantization import (
    GROUP,
    Encoded,
    Quantized,
    fit_lines,
    hadamard_rotate,
    nearest_codes,
    pack_nibbles,
    quantize,
)

DAMPING = 0.3  # of the median input's power
OUTLYING_NORM = 4  # times the median row's


def encode_with_feedback(weight: Tensor, inputs: Tensor, counts: Tensor | None = None) -> Encoded:
    """int4 for a module that was fed `inputs`. For experts, `counts` says how many of those each had."""
    if counts is None:
        return Encoded(_quantize(weight, inputs), rotated=True)
    experts = map(_quantize, weight, inputs.split(counts.tolist()))
    return Encoded(Quantized(*map(torch.stack, zip(*experts, strict=True))), rotated=True)


def _quantize(weight: Tensor, inputs: Tensor) -> Quantized:
    rotated = hadamard_rotate(weight.float())
    if not inputs.any():  # as for an expert that no token chose
        return quantize(rotated, "int4")
    feedback = _feedback(inputs.float())
    columns = rotated.T.contiguous()  # [inputs, outputs]
    codes, lines = torch.empty_like(columns), []
    for first in range(0, len(columns), GROUP):
        stop = first + GROUP
        lines.append(fit_lines(columns[first:stop].T.contiguous()))
        scales, offsets = (each[:, 0].float() for each in lines[-1])
        # Each column becomes its own error. The group's later columns take that now, and the others after.
        for at in range(first, stop):
            codes[at] = nearest_codes(columns[at], scales, offsets)
            columns[at] -= torch.addcmul(offsets, codes[at], scales)
            columns[at + 1 : stop].addr_(feedback[at, at + 1 : stop], columns[at], alpha=-1)
        columns[stop:].addmm_(feedback[first:stop, stop:].T, columns[first:stop], alpha=-1)
    scales, offsets = (torch.cat(each, dim=1) for each in zip(*lines, strict=True))
    return Quantized(pack_nibbles(codes.T.contiguous()), scales, offsets)


def _feedback(inputs: Tensor) -> Tensor:
    """Row i says how much of column i's error each later one takes. It comes from the inverse Hessian."""
    # A few tokens have inputs hundreds of times the usual size, and would leave the others no say.
    norms = inputs.norm(dim=1, keepdim=True)
    inputs = inputs / (norms / (OUTLYING_NORM * norms[norms > 0].median())).clamp(min=1).sqrt()
    hessian = hadamard_rotate(hadamard_rotate(inputs.T @ inputs).T).double()
    # With few rows, as an expert has, most of the Hessian is noise.
    power = hessian.diagonal()
    power += max(DAMPING, len(hessian) / len(inputs)) * power.median().maximum(power.mean() / 100)
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).float()
    identity = torch.eye(len(upper), device=upper.device)
    return torch.linalg.solve_triangular(upper / upper.diagonal(), identity, upper=True)
