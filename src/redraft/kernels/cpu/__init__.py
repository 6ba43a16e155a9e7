"""The CPU back end: Numba kernels for x86 with AVX2 or AVX-512.

Each row is computed by the same operations in the same order, whatever shares its batch. So a token that is
checked as part of a draft gets the very logits that it would get alone, in every precision.
"""
