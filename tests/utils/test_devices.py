import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from redraft import LLM, Options
from redraft.kernels.cpu import simd
from redraft.utils import devices
from support import GOLDEN, golden_llm


@pytest.mark.parametrize(("limit", "expected"), [("1000000\n", 10**6), ("max\n", None), (f"{2**63}\n", None)])
def test_a_containers_limit_bounds_the_memory(limit, expected, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(devices, "MEMORY_LIMITS", (tmp_path / "memory.max", tmp_path / "absent"))
    assert devices.usable_memory(torch.device("cpu")) == (expected or psutil.virtual_memory().total)


def test_a_gpu_that_shares_the_hosts_memory_is_sized_by_the_host(monkeypatch):
    monkeypatch.setattr(devices, "MEMORY_LIMITS", ())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128, available=100))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=1))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert devices.usable_memory(torch.device("cuda")) == 100


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_cpu_without_the_kernels_takes_plain_pytorch(quantize, monkeypatch):
    exact = golden_llm("llada").logits(range(20))
    monkeypatch.setattr(simd, "SUPPORTED", False)
    llm = LLM(GOLDEN / "llada", device="cpu", quantize=quantize)
    assert llm.engine.runner.name == "plain PyTorch"
    assert torch.cosine_similarity(llm.logits(range(20)), exact).median() > 0.9


def test_nothing_imports_what_windows_lacks():
    program = "import psutil, torch, sys; sys.modules['resource'] = None; import redraft.bench.workload"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_options_take_one_stop_string():
    assert Options(stop="\n").stop == Options(stop=["\n"]).stop == ("\n",)
