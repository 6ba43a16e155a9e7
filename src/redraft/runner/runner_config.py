"""Puts a model, or one rank's shard of it, on a device: budgets memory, loads, and chooses a runner."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from redraft.checkpoint.adapted_weights import AdaptedWeights
from redraft.checkpoint.adapter import Adapter
from redraft.checkpoint.draft_adapter import WithDraftAdapter
from redraft.checkpoint.drafter import StoredDrafter
from redraft.checkpoint.layout import layout
from redraft.checkpoint.model_loader import ModelReader, build_empty, load_model, read_tensors, tied_as_stored
from redraft.checkpoint.shard import WHOLE, Shard
from redraft.checkpoint.weights import RandomWeights, Weights
from redraft.errors import RedraftError, require
from redraft.models.config import ModelConfig
from redraft.models.drafter import Drafter
from redraft.models.families import Names
from redraft.models.layers import Head, Linear, Projection, RMSNorm, Router
from redraft.models.transformer import Transformer
from redraft.quantization import int4, int8
from redraft.quantization.linear import QuantizedLinear
from redraft.quantization.method import LinearMethod
from redraft.quantization.packed import Packed
from redraft.quantization.unquantized import UNQUANTIZED
from redraft.runner.draft_runner import DraftRunner
from redraft.runner.kv_cache import KVPool, bytes_per_token
from redraft.runner.model_runner import ModelRunner
from redraft.runner.skewed_router import SkewedRouter
from redraft.runner.warmup import fastest_runner
from redraft.utils.devices import has_cpu_kernels, has_fast_bfloat16, usable_memory

KV_SHARE = 0.6  # of the memory that the weights leave; activations need the rest


@dataclass(frozen=True)
class RunnerConfig:
    config: ModelConfig
    names: Names
    device: torch.device
    dtype: torch.dtype
    method: LinearMethod
    kv_tokens: int | None
    max_batch: int
    fused: bool
    shard: Shard = WHOLE
    adapter: Adapter | None = None
    draft_adapter: Adapter | None = None
    drafter: StoredDrafter | None = None
    calibrated: Path | None = None  # the folder of the weights that it was first given, if they are

    @property
    def activations(self) -> torch.dtype:
        """The dtype of keys and values too. Plain PyTorch attends no faster in 16 bits on a CPU."""
        narrow = self.dtype == torch.bfloat16 and (self.packs or self.device.type != "cpu")
        return torch.bfloat16 if narrow else torch.float32

    @property
    def packs(self) -> bool:
        return self.fused and has_cpu_kernels(self.device)

    def pool_size(self, weights: Weights | None = None) -> int:
        """In tokens. A model that cannot fit is refused here, before any of it is read.

        A quantised checkpoint's `weights` say which of its matrices are quantised, which its config does not.
        """
        config, device = self.shard.narrow(self.config), self.device
        stored = self._stored_bits(self.adapted(weights)) if weights and weights.encoded_bits else None
        needed = weight_bytes(config, self.dtype, self.method, stored)
        free = usable_memory(device) / (self.shard.ranks if device.type == "cpu" else 1)
        if needed > free:
            raise RedraftError(
                f"the model needs {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB"
                f"{' for each rank' if self.shard.ranks > 1 else ''}; {self._remedy(config, free)}"
            )
        room = int(free - needed) // bytes_per_token(config, self.activations)
        tokens = self.kv_tokens or min(int(room * KV_SHARE), self.max_batch * config.context)
        require(0 < tokens <= room, f"{device} has room for the KV of {room} tokens; use fewer kv_tokens")
        return tokens

    def merged(self, weights: Weights) -> Weights:
        if not self.adapter or weights.has_adapter:
            return weights
        return AdaptedWeights(weights, self.adapter, self.names)

    def adapted(self, weights: Weights) -> Weights:
        merged = self.merged(weights)
        return WithDraftAdapter(merged, self.draft_adapter) if self.draft_adapter else merged

    def fitted_method(self, weights: Weights) -> LinearMethod:
        """From whole matrices, so that every shard makes the same choices."""
        if weights.encoded_bits:
            return self.method
        reader = cache(partial(ModelReader, replace(self.config, draft_adapter=None), self.names, weights))
        return self.method.fitted(self.config, lambda path: reader().weight(path, self.device, self.dtype))

    def load_model(self, weights: Weights) -> Transformer:
        """Frozen, and in the form that this back end applies."""
        finish = partial(self._finish, weights, self.fitted_method(self.merged(weights)))
        model = load_model(
            self.config, self.names, self.adapted(weights), self.device, self.dtype, finish, shard=self.shard
        )
        return model.requires_grad_(False)

    def load(self, weights: Weights, pool_size: int) -> ModelRunner:
        model, device = self.load_model(weights), self.device
        if self.packs:
            from redraft.runner.cpu_runner import CpuRunner, PanelKVPool  # Numba is slow to import

            return CpuRunner(model, PanelKVPool(model.config, pool_size, device, self.activations))
        runner = ModelRunner(model, KVPool(model.config, pool_size, device, self.activations))
        fusing = self.fused and device.type == "cuda" and has_fast_bfloat16(device) and find_spec("triton")
        return fastest_runner(runner) if fusing else runner

    def load_drafter(self, drafter: Drafter) -> Drafter:
        for path, module in list(drafter.named_modules()):
            if isinstance(module, Linear):
                drafter.set_submodule(path, self._for_drafting(module))
        return drafter.to(self.device)

    def draft_runner(self, drafter: Drafter, weights: Weights, target: ModelRunner) -> DraftRunner:
        if target.model.config.tied:
            head = target.model.embedding.weight.detach()
        else:
            [head] = read_tensors(self.config, self.names, self.adapted(weights), ["head.weight"], self.dtype)
        with torch.device("meta"):
            common_head = Head(head.shape[1], len(drafter.vocabulary))
        common_head.load_state_dict({"weight": head[drafter.vocabulary]}, assign=True)
        return DraftRunner(drafter, self._for_drafting(common_head), head.to(self.device), target)

    def _for_drafting(self, module: Linear) -> nn.Module:
        """A draft need not be exact, so on a CPU it is always made in int8."""
        if self.packs:
            return int8.METHOD.pack(module)
        return module.requires_grad_(False).to(self.device, self.activations)

    def _finish(self, weights: Weights, method: LinearMethod, path: str, module: nn.Module) -> nn.Module:
        if isinstance(module, Router) and isinstance(weights, RandomWeights):
            return SkewedRouter(module, path)
        if isinstance(module, RMSNorm):
            module.fold_offset()
        if not isinstance(module, Projection):
            return module
        if isinstance(module, QuantizedLinear):  # as the checkpoint has it
            module.dtype = self.activations
            return Packed(module.encoded, module.bias) if self.packs else module
        method = UNQUANTIZED if ".adapter_" in path else method.at(path)
        return method.pack(module) if self.packs else method.load(module, self.activations)

    def _stored_bits(self, weights: Weights) -> dict[str, float]:
        """For each weight of every tensor that the checkpoint holds, once it is loaded."""
        model = build_empty(tied_as_stored(self.config, self.names, weights))
        found = {}
        for key, pieces in layout(model, self.names, weights.shapes).items():
            bits = [weights.encoded_bits.get(piece.name, 0) for piece in pieces]
            if all(bits) and isinstance(model.get_submodule(key.rpartition(".")[0]), Projection):
                found[key] = max(bits)
            elif self.method.prequantized:
                found[key] = UNQUANTIZED.bits(self.dtype)
        return found

    def _remedy(self, config: ModelConfig, free: float) -> str:
        smaller = (each for each in (int8.METHOD, int4.METHOD) if not self.method.prequantized)
        fitting = next(
            (each for each in smaller if weight_bytes(config, self.dtype, each) < 0.9 * free), None
        )
        remedy = (
            f"try quantize={fitting.name}"
            if fitting
            else "no quantize mode would fit, so use a smaller model"
        )
        return remedy + (", or more GPUs with tensor_parallel" if self.device.type == "cuda" else "")


def weight_bytes(
    config: ModelConfig, dtype: torch.dtype, method: LinearMethod, stored: Mapping[str, float] | None = None
) -> float:
    """`stored` has the bits of any tensors that `method` does not decide."""
    model, bits = build_empty(config), 0.0
    # A tied head takes memory of its own once it is quantised.
    for name, parameter in model.named_parameters(remove_duplicate=method.at("head") == UNQUANTIZED):
        path = name.rpartition(".")[0]
        own = method.at(path) if isinstance(model.get_submodule(path), Projection) else UNQUANTIZED
        bits += parameter.numel() * (stored or {}).get(name, own.bits(dtype))
    return bits / 8
