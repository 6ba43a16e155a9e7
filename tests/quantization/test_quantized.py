import pytest
import torch
import torch.nn.functional as F

from redraft import LLM, RedraftError
from redraft.checkpoint.shapes import LLADA2_MINI, LLADA_8B
from redraft.kernels import quantization
from redraft.kernels.quantization import hadamard_rotate
from redraft.models.layers import Linear, RMSNorm, Router
from redraft.quantization import methods
from redraft.runner.runner_config import weight_bytes
from support import FAMILIES, GOLDEN, golden_llm, mixed_jobs, run


@pytest.fixture
def linear(monkeypatch):
    monkeypatch.setattr(quantization, "SLICE_ELEMENTS", 1)
    torch.manual_seed(0)
    module = Linear(200, 150, bias=True).requires_grad_(False)
    module.weight.normal_()[3] = 0
    module.bias.normal_()
    return module


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def test_spreading_both_sides_keeps_their_product(linear):
    x = torch.randn(5, 200)
    assert (
        relative_error(F.linear(hadamard_rotate(x), hadamard_rotate(linear.weight), linear.bias), linear(x))
        < 1e-6
    )


@pytest.mark.parametrize(("mode", "error"), [("int8", 0.008), ("fp8", 0.03), ("int4", 0.1)])
def test_each_format_errs_by_no_more_than_its_bits_imply(mode, error, linear):
    x = torch.randn(20, 200)
    assert 0 < relative_error(methods()[mode].load(linear, torch.float32)(x), linear(x)) < error


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_quantises_and_keeps_its_norms_and_routers(family, mode):
    exact, llm, ids = golden_llm(family), golden_llm(family, quantize=mode), list(range(40))
    similarity = F.cosine_similarity(llm.logits(ids), exact.logits(ids)).median()
    assert (0.99 if mode == "int8" else 0.9) < similarity < 1
    for path, module in exact.engine.runner.model.named_modules():
        if isinstance(module, RMSNorm | Router):
            assert torch.equal(llm.engine.runner.model.get_submodule(path).weight, module.weight)
    assert all(result.forwards for result in run(llm, mixed_jobs(3)))


def test_a_16b_model_fits_a_24_gb_card_in_int8_and_16_gb_in_int4():
    assert weight_bytes(LLADA2_MINI, torch.bfloat16, methods()["int8"]) < 17e9
    assert weight_bytes(LLADA2_MINI, torch.bfloat16, methods()["int4"]) < 10.5e9


@pytest.mark.parametrize(("mode", "message"), [("fp8", "fp8 needs"), ("int3", "quantize must be")])
def test_a_mode_that_cannot_run_is_refused_by_name(mode, message):
    with pytest.raises(RedraftError, match=message):
        LLM(GOLDEN / "sdar", device="cpu", quantize=mode)


def test_int4_leaves_a_few_sensitive_matrices_in_int8():
    def read(path):
        gate_up = torch.ones(20, 4)
        gate_up[3] *= {"layers.5.mlp.gate_up": 50, "layers.9.mlp.gate_up": 3}.get(path, 1)
        return gate_up

    method = methods()["int4"].fitted(LLADA_8B, read)
    paths = [f"layers.{index}.mlp.{name}" for index in range(32) for name in ("gate_up", "down")]
    assert [path for path in paths if method.at(path).name == "int8"] == [*paths[:2], paths[11], *paths[-2:]]
