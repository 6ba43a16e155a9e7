"""4-bit integers in Hadamard-rotated groups, each with a 16-bit scale and offset."""

import torch

from redraft.kernels.quantization import GROUP
from redraft.quantization import int8
from redraft.quantization.linear import QuantizedOnLoad
from redraft.quantization.method import LinearMethod


class Int4(QuantizedOnLoad):
    name = "int4"
    rotates = True

    def bits(self, dtype: torch.dtype) -> float:
        return 4 + 32 / GROUP

    def at(self, path: str) -> LinearMethod:
        """MLPs and routed experts are the bulk of a model. The rest is too sensitive, and gets int8."""
        return self if ".mlp." in path and ".shared." not in path else int8.METHOD


METHOD = Int4()
