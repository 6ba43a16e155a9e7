import sys

import numba

from redraft.kernels.cpu import notice, packing


def test_the_first_compilation_is_announced_once_at_a_terminal(monkeypatch, caplog):
    def compile_in(module):
        def double(x):
            return 2 * x

        double.__module__ = module
        numba.njit(double)(1)
        return caplog.text.count("compiling the CPU kernels")

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(notice.LISTENER, "told", False)
    assert [compile_in(module) for module in (__name__, packing.__name__, packing.__name__)] == [0, 1, 1]
