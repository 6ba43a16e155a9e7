"""A checkpoint's weights with a LoRA merged into each as it is read, so that a forward costs no more."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from redraft.checkpoint.adapter import Adapter
from redraft.checkpoint.weights import Part, Weights
from redraft.errors import require
from redraft.kernels.quantization import Encoded
from redraft.models.families import Names

PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")


class AdaptedWeights(Weights):
    def __init__(self, base: Weights, adapter: Adapter, names: Names) -> None:
        self.base, self.adapter, self.dtype, self.shapes = base, adapter, base.dtype, dict(base.shapes)
        self._embedding, self._head = (f"{names[path][0]}.weight" for path in ("embedding", "head"))
        self.shapes.setdefault(self._head, base.shapes.get(self._embedding, ()))
        self._factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by weight, then by FACTOR
        self._replaced: dict[str, Tensor] = {}
        self._scales: dict[str, float] = {}
        for key, tensor in adapter.tensors().items():
            self._take(key.removeprefix(PREFIX), tensor)
        for name, factors in self._factors.items():
            self._check(name, factors)
        changed = self._factors.keys() | self._replaced.keys()
        require(changed, f"the adapter {adapter.name} holds no tensors; copy or download it again")
        # As in PEFT, a change to a tied embedding or head leaves the other as it was.
        if self._head not in base.shapes and not changed & {self._embedding, self._head}:
            del self.shapes[self._head]
        self.encoded_bits = {name: bits for name, bits in base.encoded_bits.items() if name not in changed}

    def read_encoded(self, name: str, part: Part = ()) -> Encoded | None:
        return self.base.read_encoded(name, part) if name in self.encoded_bits else None

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        owner = name.removesuffix(".bias").removesuffix(".weight") + ".weight"
        if not (factors := self._factors.get(owner)):
            return self._read_unmerged(target, name, part)
        self._read_unmerged(whole := torch.empty(self.shapes[name], device=target.device), name)
        factors = {key: factor.to(whole) for key, factor in factors.items()}
        if name == owner:
            # An embedding's factors are those of its transpose.
            _merge(whole.T if name == self._embedding else whole, factors, self._scales[owner])
        elif "B.bias" in factors:
            whole += factors["B.bias"] * self._scales[owner]
        target.copy_(whole[part])

    def _read_unmerged(self, target: Tensor, name: str, part: Part = ()) -> None:
        if name in self._replaced:
            target.copy_(self._replaced[name][part])
        else:
            self.base.read_into(target, name if name in self.base.shapes else self._embedding, part)

    def _take(self, key: str, tensor: Tensor) -> None:
        if match := FACTOR.fullmatch(key):
            name = self._published(f"{match[1]}.weight")
            self._factors[name][match[2]] = tensor
            if match[2] == "A":
                self._scales[name] = self.adapter.scale(match[1], len(tensor))
            return
        name = self._published(re.sub(r"\.(base_layer|modules_to_save)\.", ".", key))
        self._require(tensor.shape == self.shapes[name], f"its {name} has shape {tuple(tensor.shape)}")
        self._replaced[name] = tensor
        if name == self._embedding and ".base_layer." in key and self._head not in self.base.shapes:
            self._replaced.setdefault(self._head, tensor)  # the very tensor that the head is tied to

    def _published(self, name: str) -> str:
        """An adapter that was trained without the head lacks the first part of each name."""
        found = name if name in self.shapes else f"{self._embedding.partition('.')[0]}.{name}"
        self._require(found in self.shapes, f"the model has no {name}")
        return found

    def _check(self, name: str, factors: dict[str, Tensor]) -> None:
        self._require({"A", "B"} <= factors.keys(), f"it lacks a factor of {name}")
        shape, rank = self.shapes[name], len(factors["A"])
        outputs, inputs = (shape[-1], shape[0]) if name == self._embedding else (shape[0], shape[-1])
        expected = {"A": (rank, inputs), "B": (outputs, rank)}
        for key, factor in factors.items():
            self._require(factor.shape == expected.get(key, (outputs,)), f"its {name} has another shape")
        bias = name.removesuffix("weight") + "bias"
        self._require("B.bias" not in factors or bias in self.shapes, f"the model has no {bias}")

    def _require(self, condition: bool, cause: str) -> None:
        base = self.adapter.settings.get("base_model_name_or_path")
        require(
            condition,
            f"the adapter {self.adapter.name} does not fit this model ({cause}); "
            f"name the model that it was trained on{f', {base}' if base else ''}",
        )


def _merge(weight: Tensor, factors: dict[str, Tensor], scale: float) -> None:
    """In place. DoRA then sets the length of each row."""
    weight.addmm_(factors["B"], factors["A"], alpha=scale)
    if "magnitude_vector" in factors:
        weight *= factors["magnitude_vector"][:, None] / weight.norm(dim=1, keepdim=True).clamp(min=1e-20)
