"""Builds a transformer and fills it, one module at a time, straight on its device."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from redraft.checkpoint.layout import Piece, layout, published_tensors
from redraft.checkpoint.shard import WHOLE, Shard
from redraft.checkpoint.weights import Weights
from redraft.errors import require
from redraft.kernels.quantization import Encoded
from redraft.models.config import ModelConfig
from redraft.models.families.standard import UNUSED, Names
from redraft.models.layers import Projection
from redraft.models.transformer import Transformer
from redraft.quantization.joining import join
from redraft.quantization.linear import QuantizedLinear
from redraft.utils.devices import return_freed_memory

# Gives the module to use in place of a freshly loaded one, such as its packed form.
Finish = Callable[[str, nn.Module], nn.Module]

RETURN_MEMORY_EVERY = 2**26  # weights. Any oftener, and fetching the same pages again slows loading by half


def build_empty(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def published_shapes(config: ModelConfig, names: Names) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(tensor.shape) for name, tensor in published_tensors(build_empty(config), names).items()
    }


class ModelReader:
    """An empty model, or one rank's shard of it, whose modules can be read from the weights one by one."""

    def __init__(self, config: ModelConfig, names: Names, weights: Weights, shard: Shard = WHOLE) -> None:
        config = tied_as_stored(config, names, weights)
        self.model, self.weights = build_empty(config), weights
        self.pieces = layout(self.model, names, weights.shapes)
        _check_complete(self.model, self.pieces, weights, unused=names.get(UNUSED, ()))
        if shard.ranks > 1:
            self.pieces = {key: shard.pieces(self.model, key, own) for key, own in self.pieces.items()}
            self.model = build_empty(shard.narrow(config))

    def modules(self) -> dict[str, nn.Module]:
        """Those that hold weights, by path. A tied head holds none of its own."""
        paths = dict.fromkeys(key.rpartition(".")[0] for key in self.pieces)
        return {path: self.model.get_submodule(path) for path in paths}

    def weight(self, path: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Unquantised, and apart from its module."""
        return self._read(f"{path}.weight", self.model.get_parameter(f"{path}.weight"), device, dtype)

    def filled(self, path: str, module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """The module itself, or another in its place if its weight is stored in a form for the kernels."""
        encoded = self._encoded(path, module) if isinstance(module, Projection) else None
        state = {
            kind: each for kind, each in module.state_dict().items() if not (encoded and kind == "weight")
        }
        own = torch.float32 if module.keeps_float32 else dtype
        filled = {kind: self._read(f"{path}.{kind}", empty, device, own) for kind, empty in state.items()}
        module.load_state_dict(filled, strict=False, assign=True)
        if not encoded:
            return module
        assert isinstance(module, Projection)
        return QuantizedLinear(module, encoded.to(device), dtype)

    def _read(self, key: str, like: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return _read(self.weights, self.pieces[key], torch.empty(like.shape, dtype=dtype, device=device))

    def _encoded(self, path: str, module: Projection) -> Encoded | None:
        found = []
        for piece in self.pieces[f"{path}.weight"]:
            if not (encoded := self.weights.read_encoded(piece.name, piece.part)):
                return None
            found.append((piece.region, encoded))
        return join(found, module.weight_shape[:-1])


def tied_as_stored(config: ModelConfig, names: Names, weights: Weights) -> ModelConfig:
    """Some tied checkpoints store the head all the same."""
    return replace(config, tied=False) if f"{names['head'][0]}.weight" in weights.shapes else config


@torch.no_grad()
def load_model(
    config: ModelConfig,
    names: Names,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    finish: Finish = lambda path, module: module,
    finish_layer: Callable[[nn.Module], None] | None = None,
    shard: Shard = WHOLE,
) -> Transformer:
    """`finish_layer` gets each layer as soon as it is whole, and before the next takes any memory."""
    reader = ModelReader(config, names, weights, shard)
    model = reader.model
    modules = reader.modules()
    if shard.rank:
        modules.pop("head", None)
    model.scores = not shard.rank
    # Largest first, so that the largest passing copies are made while memory is still empty.
    by_size = sorted(modules, key=lambda path: -sum(map(torch.numel, modules[path].state_dict().values())))
    unreturned = 0
    for path in list(modules) if finish_layer else by_size:
        module = modules.pop(path)
        unreturned += sum(map(torch.numel, module.state_dict().values()))
        if unreturned > RETURN_MEMORY_EVERY:
            return_freed_memory()
            unreturned = 0
        module = reader.filled(path, module, device, dtype)
        model.set_submodule(path, finish(path, module))
        if model.config.tied and model.scores and path == "embedding":
            model.head.weight = module.get_parameter("weight")
            model.set_submodule("head", finish("head", model.head))
        layer = re.match(r"(layers\.\d+)\.", path)
        if finish_layer and layer and not any(rest.startswith(layer[0]) for rest in modules):
            finish_layer(model.get_submodule(layer[1]))
    del module
    return_freed_memory()
    model.frequencies = model.frequencies.to(device)
    return model


def read_tensors(
    config: ModelConfig, names: Names, weights: Weights, keys: Sequence[str], dtype: torch.dtype
) -> list[Tensor]:
    """A few of the model's tensors, on the CPU."""
    model = build_empty(replace(config, tied=f"{names['head'][0]}.weight" not in weights.shapes))
    pieces, state = layout(model, names, weights.shapes), model.state_dict()
    pieces.setdefault("head.weight", pieces["embedding.weight"])
    return [_read(weights, pieces[key], torch.empty(state[key].shape, dtype=dtype)) for key in keys]


def _read(weights: Weights, pieces: list[Piece], target: Tensor) -> Tensor:
    for piece in pieces:
        weights.read_into(target[piece.region], piece.name, piece.part)
    return target


def _check_complete(
    model: Transformer, pieces: dict[str, list[Piece]], weights: Weights, unused: tuple[str, ...]
) -> None:
    state = model.state_dict()
    expected = {piece.name: tuple(state[key][piece.region].shape) for key in pieces for piece in pieces[key]}
    for problem, found in (
        ("lacks", expected.keys() - weights.shapes.keys()),
        (
            "has the unexpected",
            {name for name in weights.shapes if not name.startswith(unused)} - expected.keys(),
        ),
    ):
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        require(
            not found,
            f"the checkpoint {problem} tensor {min(found, default='')}{more}; is this its own config.json?",
        )
    for name, shape in expected.items():
        require(
            weights.shapes[name] == shape,
            f"{name} has shape {weights.shapes[name]}, but config.json implies {shape}",
        )
