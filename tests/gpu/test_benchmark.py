import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from redraft import LLM
from redraft.bench.workload import experts_touched
from redraft.checkpoint.shapes import LLADA2_MINI, SHAPES


@pytest.fixture
def narrow_moe(monkeypatch):
    """LLaDA2.0-mini's routing at a toy's width."""
    moe = replace(LLADA2_MINI.moe, width=8, shared_width=8)
    sizes = {"vocab_size": 200, "hidden_size": 32, "mlp_width": 8, "layers": 2, "heads": 4, "kv_heads": 1}
    monkeypatch.setitem(SHAPES, "narrow", ("llada2_moe", replace(LLADA2_MINI, moe=moe, **sizes)))
    return LLM("random:narrow", kv_tokens=4096)


def test_the_gpu_benchmark_measures_a_router_skewed_like_a_real_one(narrow_moe):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))
    figures = script["measure"](narrow_moe, (32, 32, 2))
    assert figures["experts a block"] == pytest.approx(84, abs=5)
    assert {"steady ms", "plain steady ms", "batch 32 / batch 1"} <= figures.keys()


def test_a_batch_of_32_blocks_touches_nearly_every_expert(narrow_moe):
    assert experts_touched(narrow_moe, 32 * 32) > 250
