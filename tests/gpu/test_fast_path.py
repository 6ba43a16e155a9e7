import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from gpu import engine_checks, kernel_checks, training_checks
from redraft.kernels.gpu import attention, reduce
from redraft.runner.warmup import fastest_runner

CHECKS = kernel_checks.CHECKS | engine_checks.CHECKS | training_checks.CHECKS
# The interpreter computes masked lanes and padding too, whose values are never used.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("name", CHECKS)
def test_matches_the_reference(name):
    CHECKS[name]()


def crash(*arguments):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(
    ("module", "name", "broken", "message"),
    [
        (attention, "attend", lambda queries, *rest: queries, "hidden states differ"),
        (reduce, "reduce_logits", lambda *arguments: None, "predictions agree"),
        (attention, "attend", crash, "shared memory"),
    ],
)
def test_a_fast_path_that_fails_its_trial_says_so_and_gives_way(
    module, name, broken, message, monkeypatch, caplog
):
    plain = engine_checks.unpacked_llm("sdar", kv_tokens=12).engine.runner
    monkeypatch.setattr(module, name, broken)
    assert fastest_runner(plain) is plain
    assert message in caplog.text


def test_real_shapes_compile_for_ampere_and_hopper_without_spills():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_ahead.py")
    compilers = [
        subprocess.Popen([sys.executable, script, capability], env=environment, stdout=subprocess.PIPE)
        for capability in ("80", "90")
    ]
    # The shared memory of the smallest card that takes each path.
    for compiler, kilobytes in zip(compilers, (99, 227), strict=True):
        output = compiler.communicate()[0]
        assert compiler.returncode == 0
        kernels = [json.loads(line) for line in output.splitlines()]
        assert len({kernel["kernel"] for kernel in kernels}) == 11
        assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
        assert max(kernel["shared_bytes"] for kernel in kernels) <= kilobytes * 1024
