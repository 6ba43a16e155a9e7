"""E4M3 floats with a scale for each row."""

import torch

from redraft.quantization.linear import QuantizedOnLoad


class Fp8(QuantizedOnLoad):
    name = "fp8"

    def bits(self, dtype: torch.dtype) -> float:
        return 8

    def unmet_need(self, device: torch.device) -> str | None:
        if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
            return None
        return f"fp8 needs an Ada, Hopper or later GPU, which {device} is not; use int8"


METHOD = Fp8()
