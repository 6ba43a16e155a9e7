"""8-bit integers with a scale for each row."""

import torch

from redraft.quantization.linear import QuantizedOnLoad


class Int8(QuantizedOnLoad):
    name = "int8"

    def bits(self, dtype: torch.dtype) -> float:
        return 8


METHOD = Int8()
