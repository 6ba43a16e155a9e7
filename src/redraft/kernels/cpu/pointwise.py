"""The small ops between matrix products."""

import numpy as np

from redraft.kernels.cpu.simd import kernel, loop


@kernel
def rms_norm(x, gain, eps):
    out = np.empty_like(x)
    for row in range(len(x)):
        normalise(x[row], gain, eps, out[row])
    return out


@loop
def inverse_rms(x, eps):
    squares = np.float32(0)
    for at in range(len(x)):
        squares += x[at] * x[at]
    return np.float32(1 / np.sqrt(squares / len(x) + eps))


@loop
def normalise(x, gain, eps, out):
    scale = inverse_rms(x, eps)
    for at in range(len(x)):
        out[at] = x[at] * scale * gain[at]


@loop
def rotate(x, cos, sin, scale, out):
    """`reference.rotate` for one head, times `scale`."""
    half = len(cos) // 2
    second, second_out = x[half:], out[half:]
    for at in range(half):
        out[at] = (x[at] * cos[at] + second[at] * sin[at]) * scale
    for at in range(half):
        second_out[at] = (second[at] * cos[at] - x[at] * sin[at]) * scale
    for at in range(2 * half, len(x)):
        out[at] = x[at] * scale
