"""Triton kernels. Each wrapper's docstring names the plain PyTorch op that it must equal.

No wrapper reads a value back from the device, so a whole step can be captured as one CUDA graph.
Positions that only pad a step to its bucket's size have slot -1.
"""
