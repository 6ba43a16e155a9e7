"""A format that checkpoints come in is one `LinearMethod`, as the one defined here shows."""

import re

import pytest
import torch

from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import StoredWeights
from redraft.kernels.quantization import Quantized, quantize
from redraft.quantization import methods
from redraft.quantization.linear import QuantizedLinear
from redraft.quantization.method import LinearMethod, StoredTensor
from redraft.quantization.packed import Packed
from redraft.quantization.unquantized import UNQUANTIZED
from support import GOLDEN, edited_copy

FAMILY, IDS = "llada2_moe", list(range(3, 30))
LINEAR = r"(.*(_proj|query_key_value|dense))\.weight"


class PairedInt8(LinearMethod):
    """int8 codes, two inputs to a word and transposed, with a scale for each output. Not for the head."""

    name, prequantized = "paired", True

    def reader_of(self, settings):
        return self if settings["quant_method"] == self.name else None

    def at(self, path):
        return UNQUANTIZED if path == "head" else self

    def bits(self, dtype):
        return 8

    def stored(self, outputs, inputs):
        return {
            "codes": StoredTensor(torch.int16, outputs, inputs // 2, transposed=True),
            "scales": StoredTensor(torch.float32, outputs, 1),
        }

    def load(self, module, activations):
        return QuantizedLinear(module, decoded(module), activations)

    def pack(self, module):
        return Packed(decoded(module).dequantize(), module.bias)


def decoded(module):
    return Quantized(module.codes.view(torch.int8), module.scales[..., 0])


def encode(weights):
    for match in filter(None, [re.fullmatch(LINEAR, name) for name in weights]):
        codes, scales, _ = quantize(weights.pop(match[0]), "int8")
        weights[f"{match[1]}.codes"] = codes.view(torch.int16).T.contiguous()
        weights[f"{match[1]}.scales"] = scales[:, None]


def round_only(weights):
    for name in [name for name in weights if re.fullmatch(LINEAR, name)]:
        weights[name] = quantize(weights[name], "int8").dequantize()


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A checkpoint in that format, and an unquantised one with the same values."""
    monkeypatch.setitem(methods(), "paired", PairedInt8())
    config = {"quantization_config": {"quant_method": "paired"}}
    return edited_copy(FAMILY, tmp_path / "a", config, encode), edited_copy(
        FAMILY, tmp_path / "b", {}, round_only
    )


@pytest.mark.parametrize("fused", [False, True])
def test_it_loads_and_runs(fused, folders, device):
    ours, expected = (
        LLM(folder, fused=fused, device=device, dtype="float32").logits(IDS) for folder in folders
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    assert (ours - LLM(GOLDEN / FAMILY).logits(IDS)).abs().max() > 0.01
    with pytest.raises(RedraftError, match="quantised already"):
        LLM(folders[0], quantize="int4")


def test_it_is_sharded_as_the_unquantised_weights_are(folders):
    def second_shard(folder):
        source = open_checkpoint(folder)
        weights = StoredWeights(folder, source.stored_as.prequantized)
        return load_model(
            source.config, source.family.names, weights, torch.device("cpu"), torch.float32,
            shard=Shard(1, 2), stored_as=source.stored_as,
        )  # fmt: skip

    ours, expected = map(second_shard, folders)
    quantised = {path: module for path, module in ours.named_modules() if hasattr(module, "codes")}
    assert {path.rpartition(".")[2] for path in quantised} >= {"qkv", "out", "down", "experts_gate_up"}
    for path, module in quantised.items():
        assert torch.equal(decoded(module).dequantize(), expected.get_submodule(path).weight)


def test_a_split_through_a_group_is_refused():
    with pytest.raises(RedraftError, match="groups of 2"):
        PairedInt8().shard(range(5, 10), 10, 5)
