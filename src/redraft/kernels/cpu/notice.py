"""Tells someone at a terminal why a first run is slow."""

import logging
import sys

from numba.core import event

log = logging.getLogger(__name__)


class _FirstCompilation(event.Listener):
    told = False

    def on_start(self, compilation):
        """Numba gives this event only for a function that its cache lacks."""
        ours = compilation.data["dispatcher"].py_func.__module__.startswith(__package__)
        if ours and not self.told and sys.stderr and sys.stderr.isatty():
            self.told = True
            log.warning(
                "compiling the CPU kernels, which takes about 20 s; later runs find them in the cache"
            )

    def on_end(self, compilation):
        pass


LISTENER = _FirstCompilation()


def announce_compilation() -> None:
    event.register("numba:compile", LISTENER)
