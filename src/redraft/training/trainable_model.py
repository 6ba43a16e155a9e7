"""The model in training: its precision, adapters and sharding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint as recompute

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.model_loader import build_empty, load_model
from redraft.checkpoint.weights import Weights
from redraft.errors import needs_extra
from redraft.models.layers import Linear, OutputScale
from redraft.models.transformer import Transformer
from redraft.training.parallel_context import ParallelContext
from redraft.training.recipe import Recipe

T = TypeVar("T")


class TrainableModel(nn.Module):
    """Whatever reads the weights goes through `forward`, which is where sharded ones are gathered."""

    def __init__(
        self,
        source: Checkpoint,
        weights: Weights,
        recipe: Recipe,
        parallel: ParallelContext,
        mixed: bool,
        recomputes: bool,
    ) -> None:
        super().__init__()
        self.autocast = partial(torch.autocast, parallel.device.type, torch.bfloat16, enabled=mixed)

        def prepare(layer: nn.Module) -> None:
            if recipe.lora_rank:
                _add_adapters(layer, recipe.lora_rank)
            if recipe.compile:
                layer.forward = torch.compile(layer.forward, dynamic=True)
            if recomputes:
                layer.forward = partial(recompute, layer.forward, use_reentrant=False)
            for module in layer.modules():
                if isinstance(module, OutputScale):  # some loaders insist that its two factors stay equal
                    module.requires_grad_(False)
                # These compute in float32, so they are gathered apart from the layer's matrices.
                if mixed and getattr(module, "keeps_float32", False):
                    parallel.shard(module)
            parallel.shard(layer, in_bfloat16=mixed)

        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(recipe.seed)  # for the adapters
            self.model = load_model(
                source.config, source.family.names, weights, parallel.device,
                held_dtype(recipe, weights.dtype, mixed), finish_layer=prepare,
            )  # fmt: skip
        for part in self.model.children():
            if part is not self.model.layers:
                part.requires_grad_(not recipe.lora_rank)
        parallel.shard(self)

    def forward(self, function: Callable[[Transformer], T]) -> T:
        with self.autocast():
            return function(self.model)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def reshard_if_gathered(self) -> None:
        """A forward with no backward leaves the outermost weights gathered."""
        if isinstance(self, FSDPModule):
            self.reshard()

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """The plain model's tensors, with any adapters added in. This one stays as it is."""
        self.reshard_if_gathered()
        for key in build_empty(self.model.config).state_dict():
            path, _, kind = key.rpartition(".")
            module = self.model.get_submodule(path)
            tensor = getattr(getattr(module, "base_layer", module), kind).detach()
            if kind == "weight" and hasattr(module, "get_delta_weight"):
                tensor = tensor.float() + module.get_delta_weight("default")  # type: ignore[operator]
            yield key, tensor


def held_dtype(recipe: Recipe, stored: torch.dtype, mixed: bool) -> torch.dtype:
    """Trained weights are float32, since a learning rate of 2e-6 would vanish in bfloat16."""
    frozen_in_16_bits = recipe.lora_rank and mixed and stored == torch.bfloat16
    return torch.bfloat16 if frozen_in_16_bits else torch.float32


def _add_adapters(layer: nn.Module, rank: int) -> None:
    """To attention, dense MLPs and shared experts. Routers and routed experts stay as they are."""
    with needs_extra("train"):
        from peft import LoraConfig, inject_adapter_in_model

    targets = [path for path, module in layer.named_modules() if isinstance(module, Linear)]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), layer)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_("lora_" in name)
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
