"""Chooses each matrix product's kernel, and the form in which it takes its activations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from redraft.kernels import eight_bit
from redraft.kernels.gpu import inputs, matmul
from redraft.kernels.gpu.inputs import Form, Input
from redraft.kernels.gpu.routing import Routes
from redraft.models.config import Activation
from redraft.models.feed_forward import MoE
from redraft.models.layers import Projection

FEW_POSITIONS = 64  # beyond, unquantised products go to cuBLAS
MANY_POSITIONS = 128  # beyond, quantised ones take 8-bit activations


@dataclass(frozen=True)
class Products:
    dtype: torch.dtype
    eight_bit: bool  # whether large steps may use 8-bit activations

    def narrows(self, positions: int) -> bool:
        return self.eight_bit and positions > MANY_POSITIONS

    def form(self, module: Projection, positions: int) -> Form:
        """What the module's input should be written as, by whichever kernel makes it."""
        if _column_order(module) is not None:
            return Form(self.dtype)  # its columns have yet to be gathered
        return self._form_of_gathered(module, positions)

    def _form_of_gathered(self, module: Projection, positions: int) -> Form:
        dtype = eight_bit.activation_dtype(module.kernel_weight) if self.narrows(positions) else None
        return Form(dtype or self.dtype, module.rotates)

    def linear(self, module: Projection, x: Tensor | Input, activation: Activation | None = None) -> Tensor:
        """An `Input` is in the module's `form` already."""
        x = self._ready(module, x)
        if len(x.data) > FEW_POSITIONS and not module.quantized:
            y = module(x.data)
            return inputs.convert(y, Form(self.dtype), activation).data if activation else y
        form = Form(torch.float32 if module.float32_output else self.dtype)
        return matmul.linear(matmul.Product(x, module.kernel_weight, form, module.bias, activation))

    def in_parts(self, module: Projection, x: Tensor | Input, dtype: torch.dtype = torch.float32) -> Tensor:
        """[positions, parts, width], for the caller to sum."""
        x = self._ready(module, x)
        if len(x.data) > FEW_POSITIONS and not module.quantized:
            return module(x.data)[:, None]
        return matmul.linear(matmul.Product(x, module.kernel_weight, Form(dtype), module.bias), in_parts=True)

    def _ready(self, module: Projection, x: Tensor | Input) -> Input:
        if (order := _column_order(module)) is not None:
            x = (x.data if isinstance(x, Input) else x).index_select(1, order)
        return x if isinstance(x, Input) else inputs.convert(x, self._form_of_gathered(module, len(x)))

    def experts(self, module: MoE, xs: list[Input], routes: Routes) -> list[Tensor]:
        """Each chosen expert's weighted output, [positions, top_k, hidden], and then any shared expert's.

        `xs` has the input of each of `first_halves(module)`.
        """
        positions, ups, downs = len(routes.weights), [], []
        halves = zip(first_halves(module), _second_halves(module), xs, strict=True)
        for gate_up, down, x in halves:
            wanted = self.form(down, positions)
            # A tile of results holds a whole group of the rotation, but not one of 8-bit activations.
            written = wanted if wanted.dtype == self.dtype else Form(self.dtype)
            ups.append(_task(gate_up, x, written, module.activation))
            downs.append((down, written, wanted))
        tasks = [
            _task(down, Input(y) if written == wanted else inputs.convert(y, wanted), Form(self.dtype))
            for (down, written, wanted), y in zip(downs, matmul.grouped(routes, *ups), strict=True)
        ]
        routed, *shared = matmul.grouped(routes, *tasks)
        return [routed.unflatten(0, (positions, -1)), *shared]


def first_halves(module: MoE) -> list[Projection]:
    return [module.experts_gate_up, module.shared.gate_up] if module.shared else [module.experts_gate_up]


def _second_halves(module: MoE) -> list[Projection]:
    return [module.experts_down, module.shared.down] if module.shared else [module.experts_down]


def _task(module: Projection, x: Input, form: Form, activation: Activation | None = None) -> matmul.Product:
    return matmul.Product(x, module.kernel_weight, form, None, activation, _column_order(module))


def _column_order(module: Projection) -> Tensor | None:
    return getattr(module, "column_order", None)
