"""4-bit integers in Hadamard-rotated groups, each with a 16-bit scale and offset."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from redraft.kernels.quantization import GROUP
from redraft.models.config import ModelConfig
from redraft.quantization import int8
from redraft.quantization.linear import QuantizedOnLoad
from redraft.quantization.method import LinearMethod

LAYERS_FOR_EACH_EXCEPTION = 12  # which keeps the 8-bit MLPs to a small share of any model
OUTLYING_GAIN = 8


@dataclass(frozen=True)
class Int4(QuantizedOnLoad):
    name = "int4"
    rotates = True

    sensitive: frozenset[str] = frozenset()  # paths of dense MLPs' modules that get int8 all the same

    def bits(self, dtype: torch.dtype) -> float:
        return 4 + 32 / GROUP

    def at(self, path: str) -> LinearMethod:
        """MLPs and routed experts are the bulk of a model. The rest is too sensitive, and gets int8."""
        bulk = path.startswith("layers.") and ".mlp." in path and ".shared." not in path
        return self if bulk and path not in self.sensitive else int8.METHOD

    def fitted(self, config: ModelConfig, read: Callable[[str], Tensor]) -> "Int4":
        """Most of the error comes from the last and first layers, and from a few neurons of huge gain.

        Those give the "massive activations" that later layers rely on, and so magnify the error of `down`.
        """
        exceptions = config.layers // LAYERS_FOR_EACH_EXCEPTION
        dense = [f"layers.{index}.mlp" for index, spec in enumerate(config.layer_specs) if not spec.moe]
        ends = [f"layers.{index}.mlp" for index in (config.layers - 1, 0)][:exceptions]
        gains = {mlp: _peak_gain(read(f"{mlp}.gate_up")) for mlp in dense if exceptions and mlp not in ends}
        largest = sorted(gains, key=gains.__getitem__, reverse=True)[: 2 * exceptions]
        outlying = [mlp for mlp in largest if gains[mlp] > OUTLYING_GAIN]
        return Int4(
            frozenset([f"{mlp}.gate_up" for mlp in ends] + [f"{mlp}.down" for mlp in ends + outlying])
        )


def _peak_gain(gate_up: Tensor) -> float:
    """How much more its strongest neuron amplifies than its median one."""
    gate, up = torch.linalg.vector_norm(gate_up, dim=1, dtype=torch.float32).chunk(2)
    return ((gate * up).max() / (gate * up).median()).item()


METHOD = Int4()
