"""Mends Triton's interpreter where it rounds wrongly, and spares it work that changes no result."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

CONVERT = interpreter._convert_float


def _convert(values, source, target, rounding):
    """The interpreter's own loses the carry when a value rounds up to a power of two."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return CONVERT(values, source, target, rounding)
    return torch.from_numpy(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


@contextmanager
def mended():
    """It patches the language anew at each call within a kernel, which takes most of its time."""
    function, patched_modules = interpreter.InterpretedFunction, set()
    run = function.run

    def launch(self, *arguments, **settings):
        patched_modules.clear()
        return run(self, *arguments, **settings)

    def call(self, *arguments, **settings):
        if self.fn.__module__ not in patched_modules:
            patched_modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **settings)

    builder = interpreter.interpreter_builder
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(function, run=launch, __call__=call))
        patches.enter_context(patch.object(interpreter, "_convert_float", _convert))
        # It works out every integer's overflow, and then reports none unless it is debugging.
        patches.enter_context(
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
        )
        yield
