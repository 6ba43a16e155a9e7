import runpy
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from redraft import LLM
from redraft.bench.workload import experts_touched
from redraft.checkpoint.shapes import LLADA2_MINI, SHAPES
from redraft.kernels import reference
from support import golden_llm

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def narrow_moe(monkeypatch):
    """LLaDA2.0-mini's routing at a toy's width."""
    moe = replace(LLADA2_MINI.moe, layers=frozenset([1]), width=8, shared_width=8)
    sizes = {"vocab_size": 200, "hidden_size": 32, "mlp_width": 8, "layers": 3, "heads": 4, "kv_heads": 1}
    monkeypatch.setitem(SHAPES, "narrow", ("llada2_moe", replace(LLADA2_MINI, moe=moe, **sizes)))
    return LLM("random:narrow", kv_tokens=4096, fused=False)


@pytest.fixture
def experts_read(monkeypatch):
    """For each product with a layer's experts, how many of their matrices it has rows for."""
    read, mix = [], reference.mix_experts

    def counting(x, weights, experts, count, gate_up, down, activation):
        def counted(rows, counts):
            read.append(int(counts.count_nonzero()))
            return down(rows, counts)

        return mix(x, weights, experts, count, gate_up, counted, activation)

    monkeypatch.setattr(reference, "mix_experts", counting)
    return read


def test_the_gpu_benchmark_reports_the_experts_that_its_timed_steps_read(narrow_moe, experts_read, fed_spans):
    script = runpy.run_path(str(BENCHMARKS / "gpu.py"))
    script["timed"](narrow_moe, 32, 32, 2)
    of_one_block = [
        count for count, span in zip(experts_read, fed_spans, strict=True) if span.stop - span.start == 32
    ]
    figures = script["measure"](narrow_moe, (32, 32, 2))
    assert figures["experts a block"] == pytest.approx(statistics.fmean(of_one_block), rel=0.05)
    assert {"steady ms", "plain steady ms", "batch 32 / batch 1"} <= figures.keys()


@pytest.mark.parametrize("family", ["diffusion_gemma", "nemotron", "fast_dllm_v2"])
def test_the_gpu_benchmark_fixes_the_steps_of_each_family(family):
    timed, llm = runpy.run_path(str(BENCHMARKS / "gpu.py"))["timed"], golden_llm(family, fused=False)
    few, many = (timed(llm, 8, 8, steps)["forwards_per_request"] for steps in (2, 4))
    assert many - few == 2


def test_the_gpu_benchmark_finds_the_checks_from_its_own_folder():
    code = "import runpy, sys; assert runpy.run_path(sys.argv[1])['all_checks']()['serving']"
    subprocess.run([sys.executable, "-c", code, BENCHMARKS / "gpu.py"], cwd=BENCHMARKS, check=True)


def test_the_count_of_experts_follows_the_routing(narrow_moe, experts_read):
    """With no skew of its own, a block would touch about 163 experts."""
    assert 40 < experts_touched(narrow_moe) == experts_read[-1] < 120
    assert experts_touched(narrow_moe, 32 * 32) == experts_read[-1] > 250
    narrow_moe.engine.runner.model.layers[1].mlp.router.expert_bias[:8] += 10
    assert experts_touched(narrow_moe) == 8
