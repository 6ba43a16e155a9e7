"""Programmatic dependent launch: on Hopper, a kernel can start while the one before it still runs.

A step is some 250 short kernels, so the gaps between them add up. A kernel launched so calls
`wait_for_previous_kernel` on every path, or a later one could overtake. Before that it may read only weights
and the step's inputs.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def is_like_hopper(device: torch.device) -> bool:
    """Hopper and the data centres' Blackwell. Consumer Blackwell (120) has Ampere's shared memory."""
    if device.type == "cpu":  # the interpreter
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and 90 <= target.arch < 120


def launch_options(device: torch.device) -> dict[str, bool]:
    """The launch settings of a kernel that calls `wait_for_previous_kernel`."""
    # Only NVIDIA's back end knows `launch_pdl`.
    return (
        {"DEPENDENT_LAUNCH": True, "launch_pdl": True}
        if is_like_hopper(device)
        else {"DEPENDENT_LAUNCH": False}
    )


@triton.jit
def wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr):
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(rows, BYTES: tl.constexpr):
    """Asks for the start of each row to be brought to the L2 cache, and does not wait for it."""
    lines = rows.to(tl.int64)[:, None] + 128 * tl.arange(0, BYTES // 128)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
