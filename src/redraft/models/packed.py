"""Inference-only stand-ins for the linear modules, on a CPU."""

from torch import Tensor, nn

from redraft.devices import return_freed_memory
from redraft.kernels import cpu, reference
from redraft.kernels.quantization import Mode
from redraft.models.layers import ExpertLinear, Head, Linear


class Packed(nn.Module):
    def __init__(self, products: list[cpu.Product]) -> None:
        super().__init__()
        self.products = products

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        if counts is None:
            return self.products[0](x)
        return reference.by_expert(lambda rows, expert: self.products[expert](rows), x, counts)


def pack_for_cpu(module: Linear | ExpertLinear, mode: Mode | None) -> nn.Module:
    """The module itself, if this CPU has no packed route for it."""
    if isinstance(module, Linear):
        products = [cpu.pack(module.weight, module.bias, mode, float32_output=isinstance(module, Head))]
    else:
        products = []
        for experts in module.weight.split(16):
            products += [cpu.pack(weight, None, mode) for weight in experts]
            return_freed_memory()  # packed experts pin the holes that converting them leaves in the heap
    packed = [product for product in products if product]
    return Packed(packed) if packed else module
