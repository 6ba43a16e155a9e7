"""Checkpoints that quantising libraries wrote (see written/make.py), against those libraries' reading."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import describe_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.quantized_weights import open_weights
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import read_all
from redraft.models.layers import Projection
from redraft.quantization.formats.codes import Codes
from redraft.quantization.packed import Packed
from redraft.runner.packing import pack_text
from support import GOLDEN, edited_copy

WRITTEN = Path(__file__).parent / "written"
NAMES = sorted(path.parent.name for path in WRITTEN.glob("*/config.json"))
CPU = torch.device("cpu")


def written(name, tmp_path, settings=None, tensors=None):
    folder = shutil.copytree(WRITTEN / name, tmp_path / name)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(GOLDEN / "llada_moe" / file, folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        weights = load_file(WRITTEN / name / "model.safetensors")
        tensors(weights)
        save_file(weights, folder / "model.safetensors")
    return folder


def assert_as_expected(llm, name):
    expected = load_file(WRITTEN / name / "expected.safetensors")
    # compressed-tensors reads NVFP4 into bfloat16.
    tolerance = 0.1 if "nvfp4" in name else 1e-3
    torch.testing.assert_close(llm.logits(expected["input_ids"]), expected["logits"], atol=tolerance, rtol=0)


def linear_modules(folder, shard):
    source = describe_checkpoint(folder)
    model = load_model(
        source.config, source.family.names, open_weights(source), CPU, torch.float32, shard=shard
    )
    return {path: module for path, module in model.named_modules() if isinstance(module, Projection)}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_librarys_own_reading(name, fused, device, tmp_path):
    assert_as_expected(LLM(written(name, tmp_path), fused=fused, device=device, dtype="float32"), name)


@pytest.mark.parametrize("name", NAMES)
def test_codes_stay_as_small_as_they_were_stored(name, tmp_path):
    modules = linear_modules(written(name, tmp_path), Shard())
    expanded = {path for path, module in modules.items() if not module.quantized}
    left_out = {
        "compressed": {"layers.1.attention.qkv"},
        "fp8": {f"layers.{n}.attention.out" for n in (0, 1)},
    }
    assert expanded == {"head"} | left_out.get(name.partition("-")[0], set())
    bits = {module.encoded.weight.bits for module in modules.values() if module.quantized}
    assert bits == {4 if any(mark in name for mark in ("gptq-4", "awq", "w4")) else 8}


@pytest.mark.parametrize("name", NAMES)
def test_each_shard_multiplies_its_part_of_the_same_weights(name, tmp_path):
    folder, shard = written(name, tmp_path), Shard(3, 4)
    weights = open_weights(describe_checkpoint(folder))
    weights.dtype = torch.float32
    plain = shutil.copytree(folder, tmp_path / "plain")
    save_file(read_all(weights), plain / "model.safetensors")
    expected, modules = linear_modules(plain, shard), linear_modules(folder, shard)
    assert modules["layers.0.mlp.down"].quantized and not expected["layers.0.mlp.down"].quantized
    for path, module in modules.items():
        if module.quantized:
            x = torch.randn(3, expected[path].weight.shape[-1])
            counts = [torch.tensor([3])] if "experts" in path else []
            for ours in (module, Packed(module.encoded, None)):
                torch.testing.assert_close(ours(x, *counts), expected[path](x, *counts), atol=1e-4, rtol=0)


def test_two_ranks_agree_with_the_library(tmp_path):
    name = "gptq-4-g32-act-order"
    with LLM(written(name, tmp_path), device="cpu", dtype="float32", tensor_parallel=2) as llm:
        assert_as_expected(llm, name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["gptq-4-g32-act-order", "gptq-8-by-row", "fp8-blocks", "compressed-nvfp4"])
def test_the_triton_kernels_multiply_them(name, tmp_path):
    pytest.importorskip("triton")
    from redraft.runner.triton_runner import TritonRunner

    llm = LLM(written(name, tmp_path), fused=False, dtype="float32", kv_tokens=32)
    plain, step = llm.engine.runner, pack_text([3, 4, 5], llm.config)
    expected, ours = (runner.run(step)[1] for runner in (plain, TritonRunner(plain.model, plain.pool)))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_matrices_that_are_fused_may_differ_in_their_order(tmp_path):
    def reverse_keys(weights):
        name = "model.layers.0.self_attn.k_proj.g_idx"
        weights[name] = weights[name].flip(0)

    folder = written("gptq-4-g32-act-order", tmp_path, tensors=reverse_keys)
    module = linear_modules(folder, Shard())["layers.0.attention.qkv"]
    keys = torch.empty(32, 64)
    open_weights(describe_checkpoint(folder)).read_into(keys, "model.layers.0.self_attn.k_proj.weight")
    assert torch.equal(module.weight[64:96], keys)


def test_every_e4m3_value_is_decoded_on_the_cpu():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    codes = codes.view(torch.uint8)[~codes.float().isnan()].view(codes.dtype).view(2, 127)
    encoded = Codes.in_blocks(codes, torch.tensor(0.5)).encoded(())
    assert torch.equal(Packed(encoded, None)(torch.eye(127)).T, codes.float() / 2)


def test_stacked_experts_may_be_in_fp8(tmp_path):
    def quantise(weights, read_back=False):
        for name in [name for name in weights if ".experts." in name]:
            scales = weights[name].abs().amax(dim=(1, 2), keepdim=True) / 448
            codes = (weights[name] / scales).to(torch.float8_e4m3fn)
            weights |= (
                {name: codes.float() * scales} if read_back else {name: codes, f"{name}_scale_inv": scales}
            )

    config = {"quantization_config": {"quant_method": "fp8"}}
    ours = LLM(edited_copy("diffusion_gemma", tmp_path / "a", config, quantise), fused=False)
    expected = LLM(edited_copy("diffusion_gemma", tmp_path / "b", {}, lambda each: quantise(each, True)))
    experts = ours.engine.runner.model.layers[0].mlp.experts_down
    assert experts.encoded.weight.codes.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(ours.logits(range(5, 25)), expected.logits(range(5, 25)), atol=1e-3, rtol=0)


def test_memory_is_planned_by_what_the_checkpoint_really_quantised(tmp_path, monkeypatch):
    monkeypatch.setattr("redraft.runner.runner_config.usable_memory", lambda device: 130_000)
    LLM(written("gptq-4-g64", tmp_path), kv_tokens=32, device="cpu")
    with pytest.raises(RedraftError, match="the model needs"):
        LLM(written("compressed-w8a16", tmp_path, {"config_groups": {}}), kv_tokens=32, device="cpu")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq-4-g64", {"bits": 3}, "with bits=3"),
        ("gptq-4-g64", {"checkpoint_format": "marlin"}, "with checkpoint_format=marlin"),
        ("gptq-4-g64", {"dynamic": {"+:.*down": {"bits": 2}}}, "with bits=2"),
        ("awq", {"version": "GEMV"}, "with version=gemv"),
        ("awq", {"quant_method": "bitsandbytes"}, r"quantised \(bitsandbytes\)"),
        ("fp8-blocks", {"fmt": "e5m2"}, "with fmt=e5m2"),
        ("compressed-w8a8", {"format": "mxfp4-pack-quantized"}, "with format=mxfp4"),
        ("compressed-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "with format=sparse"),
        ("compressed-w8a8", {"transform_config": {"config_groups": {"u": {}}}}, "with transform_config"),
        ("compressed-w8a8", {"config_groups": {"group_0": 3}}, "incomplete"),
    ],
)
def test_other_variants_are_refused_without_their_weights(name, settings, message, tmp_path):
    folder = written(name, tmp_path, settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises(RedraftError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "kind", "change", "message"),
    [
        ("gptq-4-g64", "qzeros", None, "lacks tensor .*qzeros"),
        ("gptq-4-g64", "g_idx", lambda groups: groups + 9, "is not as gptq stores it"),
        ("gptq-4-g64", "bias", lambda bias: bias + 1, "unexpected tensor .*bias"),
        ("awq", "scales", lambda scales: scales[:5].clone(), "is not as awq stores it"),
        ("fp8-blocks", "weight_scale_inv", None, "lacks tensor .*weight_scale"),
        ("compressed-w4a16-asymmetric", "weight_zero_point", None, "lacks tensor .*zero_point"),
    ],
)
def test_tensors_that_do_not_match_are_refused(name, kind, change, message, tmp_path):
    def damage(weights):
        tensor = weights.pop(key := f"model.layers.0.mlp.down_proj.{kind}")
        weights |= {key: change(tensor)} if change else {}

    with pytest.raises(RedraftError, match=message):
        LLM(written(name, tmp_path, tensors=damage))


def test_a_trait_that_a_quantised_checkpoint_leaves_open_is_asked_for(tmp_path, monkeypatch):
    LLM(GOLDEN / "sdar", block_size=8, quantize="int8").save(tmp_path / "saved")
    (tmp_path / "saved/redraft.json").unlink()
    monkeypatch.setattr("redraft.checkpoint.checkpoint.is_small", lambda shapes: False)
    with pytest.raises(RedraftError, match="--block-size"):
        LLM(tmp_path / "saved")


def test_they_are_not_quantised_a_second_time(tmp_path):
    folder = written("awq", tmp_path)
    with pytest.raises(RedraftError, match="quantised already"):
        LLM(folder, quantize="int8")
    with pytest.raises(RedraftError, match="quantised already"):
        LLM(folder).save(tmp_path / "again")
