"""Keeps the kernels to as many threads as torch is set to use."""

import threading

import numba
import torch

_this_thread = threading.local()


def thread_count() -> int:
    wanted = torch.get_num_threads()
    if getattr(_this_thread, "wanted", None) != wanted:
        _this_thread.wanted = wanted
        _this_thread.count = min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_this_thread.count)
        torch.set_num_threads(wanted)  # the two share OpenMP, whose count Numba resets when it starts
    return _this_thread.count
