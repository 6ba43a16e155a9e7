"""Builds a transformer and fills it, one module at a time, straight on its device."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from redraft.checkpoint.layout import Piece, layout, published_tensors
from redraft.checkpoint.shard import WHOLE, Shard
from redraft.checkpoint.weights import Weights
from redraft.errors import require
from redraft.models.config import ModelConfig
from redraft.models.families.standard import UNUSED, Names
from redraft.models.layers import Projection
from redraft.models.transformer import Transformer
from redraft.quantization.method import LinearMethod, StoredTensor
from redraft.quantization.unquantized import UNQUANTIZED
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
    stored_as: LinearMethod = UNQUANTIZED,
) -> Transformer:
    """`finish_layer` gets each layer as soon as it is whole, and before the next takes any memory."""
    if f"{names['head'][0]}.weight" in weights.shapes:
        config = replace(config, tied=False)  # some tied checkpoints store the head all the same
    model = build_empty(config)
    quantized = _expect_quantized(model, stored_as)
    pieces = layout(model, names, weights.shapes)
    for key, stored in quantized.items():
        pieces[key] = [piece._replace(transposed=stored.transposed) for piece in pieces[key]]
    _check_complete(model, pieces, weights, unused=names.get(UNUSED, ()))
    if shard.ranks > 1:
        pieces = {key: shard.pieces(model, key, whole, stored_as) for key, whole in pieces.items()}
        model = build_empty(shard.narrow(config))
        _expect_quantized(model, stored_as)

    modules = {path: module for path, module in model.named_modules() if hasattr(module, "keeps_float32")}
    if config.tied or shard.rank:
        del modules["head"]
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
        filled, usual = {}, torch.float32 if module.keeps_float32 else dtype
        for kind, empty in module.state_dict().items():
            key = f"{path}.{kind}"
            kept = empty.dtype if key in quantized else usual
            filled[kind] = _read(weights, pieces[key], torch.empty(empty.shape, dtype=kept, device=device))
        module.load_state_dict(filled, assign=True)
        del filled
        model.set_submodule(path, finish(path, module))
        if config.tied and model.scores and path == "embedding":
            model.head.weight = module.get_parameter("weight")
            model.set_submodule("head", finish("head", model.head))
        layer = re.match(r"(layers\.\d+)\.", path)
        if finish_layer and layer and not any(rest.startswith(layer[0]) for rest in modules):
            finish_layer(model.get_submodule(layer[1]))
    del module
    return_freed_memory()
    model.frequencies = model.frequencies.to(device)
    return model


def _expect_quantized(model: Transformer, method: LinearMethod) -> dict[str, StoredTensor]:
    """Gives each linear module the tensors that a pre-quantised checkpoint has in place of its weight."""
    expected = {}
    for path, module in model.named_modules():
        if isinstance(module, Projection) and (tensors := method.at(path).stored(*module.weight_shape[-2:])):
            del module.weight
            for kind, stored in tensors.items():
                shape = *module.weight_shape[:-2], stored.rows, stored.columns
                module.register_buffer(kind, torch.empty(shape, dtype=stored.dtype, device="meta"))
                expected[f"{path}.{kind}"] = stored
    return expected


def read_tensors(
    config: ModelConfig, names: Names, weights: Weights, keys: Sequence[str], dtype: torch.dtype
) -> list[torch.Tensor]:
    """A few of the model's tensors, on the CPU."""
    model = build_empty(replace(config, tied=f"{names['head'][0]}.weight" not in weights.shapes))
    pieces, state = layout(model, names, weights.shapes), model.state_dict()
    pieces.setdefault("head.weight", pieces["embedding.weight"])
    return [_read(weights, pieces[key], torch.empty(state[key].shape, dtype=dtype)) for key in keys]


def _read(weights: Weights, pieces: list[Piece], target: torch.Tensor) -> torch.Tensor:
    for piece in pieces:
        part = (*piece.part, slice(None))[1::-1] if piece.transposed and piece.part else piece.part
        weights.read_into(_as_published(target, piece), piece.name, part)
    return target


def _as_published(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    return tensor[piece.region].mT if piece.transposed else tensor[piece.region]


def _check_complete(
    model: Transformer, pieces: dict[str, list[Piece]], weights: Weights, unused: tuple[str, ...]
) -> None:
    state = model.state_dict()
    expected = {
        piece.name: tuple(_as_published(state[key], piece).shape) for key in pieces for piece in pieces[key]
    }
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
