"""Inference-only stand-ins for the linear modules, on a CPU."""

from torch import Tensor, nn

from redraft.kernels import cpu
from redraft.models.layers import ExpertLinear, Head, Linear


class Packed(nn.Module):
    def __init__(self, products: list[cpu.Product]) -> None:
        super().__init__()
        self.products = products

    def forward(self, x: Tensor, expert: int = 0) -> Tensor:
        return self.products[expert](x)


def pack_for_cpu(module: nn.Module) -> nn.Module:
    if isinstance(module, Linear):
        products = [cpu.pack(module.weight, module.bias, float32_output=isinstance(module, Head))]
    elif isinstance(module, ExpertLinear):
        products = [cpu.pack(weight, None) for weight in module.weight]
    else:
        return module
    packed = [product for product in products if product]
    return Packed(packed) if packed else module
