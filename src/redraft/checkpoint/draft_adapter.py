"""Nemotron's LoRA for drafting. It acts on drafts alone, so it joins the weights and is never merged."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from redraft.checkpoint.adapter import CONFIG_FILE, WEIGHTS_FILE, Adapter
from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.tensor_weights import TensorWeights
from redraft.checkpoint.weights import Part, Weights
from redraft.errors import require
from redraft.kernels.quantization import Encoded
from redraft.models.config import DraftAdapter, ModelConfig

FOLDER = "linear_spec_lora"


def takes_draft_adapter(checkpoint: Checkpoint) -> bool:
    return "layers.{}.attention.adapter_down" in checkpoint.family.names


def is_draft_adapter(name: str | Path, checkpoint: Checkpoint) -> bool:
    path = Path(name).expanduser()
    return takes_draft_adapter(checkpoint) and FOLDER in (path.name, path.resolve().name)


def choose_draft_adapter(name: str | Path | None, checkpoint: Checkpoint) -> Adapter | None:
    """`auto` is the checkpoint's own, if it has one."""
    if name is None or name == "none":
        return None
    if name != "auto":
        return Adapter.open(name)
    own, files = checkpoint.folder / FOLDER, (CONFIG_FILE, WEIGHTS_FILE)
    if checkpoint.repository and not all((own / file).exists() for file in files):
        same_commit = checkpoint.repository._replace(revision=checkpoint.folder.name)
        same_commit.fetch(["config.json"], [f"{FOLDER}/{file}" for file in files], with_bar=True)
    return Adapter.open(own) if (own / CONFIG_FILE).exists() else None


def with_draft_adapter(checkpoint: Checkpoint, adapter: Adapter) -> ModelConfig:
    shapes = {name: tuple(tensor.shape) for name, tensor in adapter.tensors().items()}
    rank = next((shape[0] for name, shape in shapes.items() if ".lora_A." in name), 1)
    config = replace(checkpoint.config, draft_adapter=DraftAdapter(rank, adapter.scale("o_proj", rank)))
    published = published_shapes(config, checkpoint.family.names)
    require(
        shapes == {name: shape for name, shape in published.items() if ".lora_" in name},
        f"{adapter.name} is no draft adapter for {checkpoint.name}, which is a LoRA of one rank on every "
        f"o_proj; name the model's own {FOLDER}, or set drafter to none",
    )
    return config


class WithDraftAdapter(Weights):
    def __init__(self, base: Weights, adapter: Adapter) -> None:
        self.base, self.own = base, TensorWeights(adapter.tensors())
        self.shapes, self.dtype = {**base.shapes, **self.own.shapes}, base.dtype
        self.encoded_bits = base.encoded_bits

    def read_encoded(self, name: str, part: Part = ()) -> Encoded | None:
        return self.base.read_encoded(name, part)

    def read_into(self, target: Tensor, name: str, part: Part = ()) -> None:
        (self.own if name in self.own.shapes else self.base).read_into(target, name, part)
