"""Counts the launches and bytes of a GPU step, with no card: python benchmarks/launches.py [--kernels]

The real step runs on meta tensors. Each Triton launch is counted, and each PyTorch operation that is not a
view or an allocation. A launch is taken to move each of its tensors once, but of the experts, the embedding
and the KV pool only what the step needs. To count another commit, put its src/ on PYTHONPATH.
"""

import sys
from collections import Counter
from functools import partialmethod
from pathlib import Path
from unittest.mock import patch

sys.path.remove(str(Path(__file__).parent))  # whose gpu.py would hide tests/gpu
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from gpu.meta_step import META, meta_runner, pretend_card, quantized_as, step_of
from redraft.checkpoint.shapes import SHAPES
from redraft.kernels.sampling import gumbel_table
from redraft.runner.skewed_router import BLOCK, TOUCHED_SHARE

# (requests, positions fed, rows scored, keys), each request's
LLADA2_STEPS = {"batch 1": (1, 32, 32, 256), "batch 1, long": (1, 32, 32, 416), "batch 32": (32, 32, 32, 256)}
CASES = [
    *(("llada2-mini", mode, LLADA2_STEPS) for mode in (None, "int8", "int4")),
    ("llada-8b", None, {"steady": (1, 32, 32, 1280), "refresh": (1, 1280, 32, 1280)}),
    ("diffusiongemma-26b", None, {"batch 1": (1, 256, 256, 512)}),
    ("nemotron-8b", None, {"batch 1": (1, 32, 32, 256)}),
    ("fast-dllm-v2-7b", None, {"batch 1": (1, 32, 32, 256)}),
]
GATHERS = {"index", "index_select"}


class Tally(TorchDispatchMode):
    def __init__(self, runner, requests, fed, keys):
        super().__init__()
        self.launches, self.bytes = Counter(), Counter()
        model, positions = runner.model, requests * fed
        modules = [module.kernel_weight for module in model.modules() if hasattr(module, "kernel_weight")]
        self.weights = {
            _storage(each) for each in tree_leaves([modules, list(model.parameters())]) if each is not None
        }
        # Each block of positions favours experts of its own.
        touched = 1 - (1 - TOUCHED_SHARE) ** (positions / BLOCK)
        stacks = [part for weight in modules if weight[0].ndim == 3 for part in weight if part is not None]
        self.shares = dict.fromkeys(map(_storage, stacks), touched)
        self.shares |= dict.fromkeys(
            map(_storage, [runner.page_table, gumbel_table(model.config.vocab_size, META)]), 0
        )
        self.pool, self.table = _storage(runner.pool.memory), _storage(model.embedding.weight)
        self.written, self.read = positions / runner.kv_tokens, requests * keys / runner.kv_tokens
        self.embedded = positions / model.config.vocab_size

    def count(self, name, arguments):
        self.launches[name] += 1
        tensors = {id(each): each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)}
        for tensor in tensors.values():
            storage = _storage(tensor)
            kind, share = "weights" if storage in self.weights else "other", self.shares.get(storage, 1)
            if storage == self.pool:
                kind, share = "KV", self.read if name == "_attend" else self.written
            elif storage == self.table and name == "_embed":
                share = self.embedded
            self.bytes[kind] += tensor.nbytes * share

    def __torch_dispatch__(self, operation, types, arguments=(), settings=None):
        result, name = operation(*arguments, **settings or {}), operation.overloadpacket.__name__
        if not operation.is_view and "empty" not in name and name != "_unsafe_view" and result.numel():
            read = result if name in GATHERS else () if name == "new_zeros" else arguments
            self.count(name, [read, result])
        return result


def _launcher(kernel, counted, grid):
    return lambda *arguments, **settings: counted.count(kernel.fn.__name__, arguments)


def _storage(tensor):
    return tensor.untyped_storage()._cdata


@torch.no_grad()
def tally(runner, requests, fed, scored, keys):
    buffers = runner.stage(step_of(requests, fed, scored, keys))
    for _ in range(2):  # the first time fills caches
        counted = Tally(runner, requests, fed, keys)
        with counted, patch.object(KernelInterface, "__getitem__", partialmethod(_launcher, counted)):
            runner.forward(buffers)
    return counted


def main(by_kernel):
    pretend_card(90)
    print("| Shape | Step | Launches | Weights, GB | KV, GB | Other, GB |\n" + "|---" * 6 + "|")
    for shape, mode, steps in (case for case in CASES if case[0] in SHAPES):
        runner = meta_runner(SHAPES[shape][1], quantized_as(mode))
        for name, sizes in steps.items():
            counted = tally(runner, *sizes)
            gigabytes = (f"{counted.bytes[kind] / 1e9:.2f}" for kind in ("weights", "KV", "other"))
            cells = f"{shape} {mode or 'bfloat16'}", name, counted.launches.total()
            print(
                "|",
                " | ".join(map(str, [*cells, *gigabytes])),
                "|",
                dict(counted.launches) if by_kernel else "",
            )


if __name__ == "__main__":
    main("--kernels" in sys.argv)
