import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from redraft.checkpoint.shapes import LLADA_8B
from redraft.decoding.grid import CAUSAL
from redraft.decoding.spans import Span, with_tree
from redraft.decoding.tree import ROOT, DraftTree
from redraft.kernels import quantization, reference
from redraft.kernels.cpu import reduce, simd, soft_embedding
from redraft.kernels.cpu.packing import PackedMatrix, as_array
from redraft.kernels.sampling import Sampling, gumbel_table, reduce_logits
from redraft.models.ops import PLAIN
from redraft.models.rope import layer_rotations, rope_frequencies
from redraft.models.transformer import SelfAttention
from redraft.runner.cpu_runner import CpuOps, PanelKVPool
from redraft.runner.kv_cache import KVPool

pytestmark = pytest.mark.skipif(not simd.SUPPORTED, reason="the kernels need x86 with AVX2")
CPU = torch.device("cpu")
FORMATS = [
    (torch.float32, None, 1e-6),
    (torch.float16, None, 1e-6),
    (torch.bfloat16, None, 0.004),
    (torch.float32, "int8", 0.025),
    (torch.float32, "int4", 0.11),
]


def relative_error(ours, expected):
    return ((torch.from_numpy(ours) - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "mode", "error"), FORMATS)
def test_products_match_the_reference_survive_outliers_and_ignore_their_batch(
    dtype, mode, error, monkeypatch
):
    monkeypatch.setattr(quantization, "CACHED_ELEMENTS", 1)
    torch.manual_seed(0)
    for outputs, inputs, rows in [(150, 200, 21), (64, 2049, 300), (7, 65, 40)]:
        weight, bias, x = (
            torch.randn(outputs, inputs).to(dtype),
            torch.randn(outputs),
            torch.randn(rows, inputs),
        )
        x[0] *= 1000
        x[:, 7] *= 30 if outputs > 7 else 1
        matrix, expected = PackedMatrix(weight, bias, mode), F.linear(x, weight.float(), bias)
        ours = matrix.multiply(x.numpy())
        assert relative_error(ours[1:], expected[1:]) < error
        assert np.array_equal(matrix.multiply(x[-1:].numpy()), ours[-1:])
        for activation in () if outputs % 2 else reference.ACTIVATIONS:
            gated = matrix.multiply(x.numpy(), activation=activation)
            assert relative_error(gated[1:], reference.glu(torch.from_numpy(ours[1:]), activation)) < 1e-6


def test_all_experts_are_multiplied_in_one_call():
    torch.manual_seed(0)
    weight, x, counts = torch.randn(5, 70, 40), torch.randn(14, 40), torch.tensor([0, 11, 1, 0, 2])
    expected = reference.by_expert(lambda rows, expert: F.linear(rows, weight[expert]), x, counts)
    ours = PackedMatrix(weight).multiply(x.numpy(), np.array([0, 0, 11, 12, 12, 14]))
    assert relative_error(ours, expected) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "dim", "qk_norm", "error"), [(torch.float32, 12, True, 1e-5), (torch.bfloat16, 80, False, 0.01)]
)
@pytest.mark.parametrize("window", [None, 2, 25])
def test_attention_over_scattered_pages_equals_the_plain_one(dtype, dim, qk_norm, error, window):
    """Two prompts; then a draft tree after one, and a block inside the other. Unwritten slots hold NaN."""
    torch.manual_seed(0)
    config = replace(
        LLADA_8B, layers=1, heads=6, kv_heads=2, head_dim=dim, rotary_dim=8, hidden_size=8, qk_norm=qk_norm
    ).with_layers(lambda _, spec: replace(spec, window=window, query_scale=0.7))
    module = SelfAttention(config, config.layer_specs[0]).requires_grad_(False)
    for gain in module.parameters():
        gain.normal_()
    tree = DraftTree()
    for parent in (ROOT, ROOT, 0, 1, 3, 0):
        tree.add(parent, 0, 0)
    steps = [
        [Span(0, 60, np.arange(1, 61), None, grid=CAUSAL), Span(0, 70, np.full(70, 70), None)],
        [
            with_tree(Span(60, 61, np.array([61]), None, grid=CAUSAL), tree),
            Span(20, 25, np.full(5, 70), None),
        ],
    ]
    pages, (plain, fast) = (
        [[4, 0, 5], [1, 2, 3]],
        (kind(config, 192, CPU, dtype) for kind in (KVPool, PanelKVPool)),
    )
    for pool in (plain, fast):
        pool.memory.fill_(torch.nan)
    for spans in steps:
        fed = sum(span.stop - span.start for span in spans)
        qkv = torch.randn(fed, 10 * dim)
        [rotation] = layer_rotations(config, rope_frequencies(config), torch.arange(fed), PLAIN)
        expected = PLAIN.attend(module, qkv, rotation, plain.for_step(spans, pages)[0])
        [rotation] = layer_rotations(config, rope_frequencies(config), torch.arange(fed), CpuOps())
        ours = CpuOps().attend(module, qkv.numpy(), rotation, fast.for_step(spans, pages)[0])
        assert relative_error(ours, expected.float()) < error
    for pool in (plain, fast):
        pool.copy(np.array([130, 40]), np.array([3, 161]))
    torch.testing.assert_close(
        fast.read(0, pages[0], 67), plain.read(0, pages[0], 67), atol=5 * error, rtol=0
    )


@pytest.mark.parametrize("vocab", [7, 256, 1301])
def test_logits_reduce_as_in_the_reference(vocab):
    """With a banned token, a tie for the top, and rows that sample beside rows that do not."""
    torch.manual_seed(0)
    logits = 6 * torch.randn(9, vocab)
    logits[:, 2], logits[0, 5], logits[0, -1] = -torch.inf, 40, 40
    sampling = Sampling(torch.arange(9.0) % 3 * 2, torch.ones(9), torch.zeros(9), 1000 * torch.arange(9.0))
    noise = [each.numpy() for each in (sampling.temperature, sampling.noise_offset, gumbel_table(vocab, CPU))]
    ours = logits.clone()
    reduced = reduce.reduce_logits(ours.numpy(), np.zeros((0, 0), np.int64), *noise, True, 2)
    expected = reduce_logits(logits, sampling, None, with_entropy=True)
    torch.testing.assert_close(torch.from_numpy(reduced), expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(ours, logits)  # both now hold probabilities


def test_the_soft_cap_holds_for_logits_of_any_size():
    logits = torch.tensor([[0, 1e-3, -0.7, 12, -45, 3e3, -1e30]])
    expected = reference.soft_cap(logits, 30)
    reduce.soft_cap(logits.numpy(), 30.0, 2)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 0.004)])
def test_soft_embeddings_equal_the_product_whatever_their_batch(dtype, error):
    torch.manual_seed(0)
    probabilities, table = torch.randn(11, 701).softmax(dim=-1), torch.randn(701, 75).to(dtype)
    ours = soft_embedding.expected(probabilities.numpy(), as_array(table), 2)
    assert relative_error(ours, probabilities @ table.float()) < error
    assert np.array_equal(soft_embedding.expected(probabilities[-1:].numpy(), as_array(table), 1), ours[-1:])


@pytest.mark.skipif(not simd.AVX512, reason="the tests above already ran on AVX2")
def test_the_same_holds_with_avx2_alone():
    older = {"NUMBA_CPU_NAME": "znver3", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | older, check=True)
