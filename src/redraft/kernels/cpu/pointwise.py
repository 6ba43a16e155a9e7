"""The small ops between matrix products."""

import numpy as np

from redraft.kernels.cpu.simd import LANES, exp, kernel, load, loop, splat, store

# GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x²)).
LINEAR = 2 * (2 / np.pi) ** 0.5
CUBIC = 0.044715 * LINEAR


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


@kernel
def geglu(gate_up):
    """`reference.glu` with gelu_tanh. SwiGLU needs no kernel: it is part of the product."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = np.empty((rows, width), np.float32)
    padded = np.zeros(width + LANES, np.float32)  # so that the last register may reach past the row
    for row in range(rows):
        for at in range(width):
            padded[at] = gate_up[row, at]
        for at in range(0, width, LANES):
            gate = load(padded, at)
            store(padded, at, gate / (splat(1) + exp(gate * (splat(-LINEAR) - splat(CUBIC) * gate * gate))))
        for at in range(width):
            out[row, at] = padded[at] * gate_up[row, width + at]
    return out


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
