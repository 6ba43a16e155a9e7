import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from gpu import engine_checks, interpreter, kernel_checks, product_checks, training_checks
from redraft.kernels.gpu import attention, inputs, reduce
from redraft.runner import triton_products
from redraft.runner.kv_cache import KVPool
from redraft.runner.triton_ops import TritonOps
from redraft.runner.triton_runner import TritonRunner
from redraft.runner.warmup import check_replays, fastest_runner, trial_step

CHECKS = kernel_checks.CHECKS | product_checks.CHECKS | engine_checks.CHECKS | training_checks.CHECKS
# The interpreter computes masked lanes and padding too, whose values are never used.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def mended_interpreter():
    with interpreter.mended():
        yield


@pytest.mark.parametrize("name", CHECKS)
def test_matches_the_reference(name):
    CHECKS[name]()


def crash(*arguments):
    raise RuntimeError("out of resource: shared memory")


def no_update(ops, module, mixed, adapted):
    return ops.stream(mixed.new_zeros(len(mixed), module.out.weight_shape[0]))


@pytest.mark.parametrize(
    ("family", "module", "name", "broken", "message"),
    [
        ("sdar", attention, "attend", lambda queries, *rest: queries, "hidden states differ"),
        ("sdar", reduce, "reduce_logits", lambda *arguments: None, "predictions agree"),
        ("sdar", attention, "attend", crash, "shared memory"),
        ("nemotron", TritonOps, "adapt", no_update, "hidden states differ"),
        ("diffusion_gemma", reduce, "probabilities", lambda logits, *rest: logits, "soft embeddings differ"),
    ],
)
def test_a_fast_path_that_fails_its_trial_says_so_and_gives_way(
    family, module, name, broken, message, monkeypatch, caplog
):
    plain = engine_checks.unpacked_llm(family, kv_tokens=8).engine.runner
    monkeypatch.setattr(module, name, broken)
    assert fastest_runner(plain) is plain
    assert message in caplog.text


def test_8_bit_activations_that_fail_the_trial_give_way_to_16(monkeypatch, caplog):
    plain = engine_checks.unpacked_llm("sdar", quantize="int8").engine.runner
    plain = type(plain)(plain.model, KVPool(plain.model.config, 8, plain.device, kernel_checks.DTYPES[1]))
    convert = inputs.convert

    def with_wrong_scales(*arguments):
        x = convert(*arguments)
        return x if x.scales is None else x._replace(scales=-x.scales)

    monkeypatch.setattr(triton_products, "MANY_POSITIONS", 4)
    monkeypatch.setattr(inputs, "convert", with_wrong_scales)
    fused = fastest_runner(plain)
    assert isinstance(fused, TritonRunner) and not fused.products.eight_bit
    assert "without 8-bit activations" in caplog.text


@pytest.mark.parametrize("family", ["llada", "nemotron"])
def test_a_trial_may_go_on_from_the_keys_of_the_one_before(family, monkeypatch):
    """As the last does on a card. Here the pool is too small for those lengths."""
    monkeypatch.setattr("redraft.runner.warmup.TRIALS", ((9, 9, 4), (9, 3, 3)))
    assert isinstance(fastest_runner(engine_checks.unpacked_llm(family).engine.runner), TritonRunner)


def test_the_trial_catches_a_kernel_that_reads_the_step_before(monkeypatch):
    plain = engine_checks.unpacked_llm("sdar", kv_tokens=8).engine.runner
    fused, step = TritonRunner(plain.model, plain.pool), trial_step(plain.model.config, 3, 3, 3)
    check_replays(fused, step)
    attend, left_over = attention.attend, {}

    def overtaking(queries, keys, *rest):
        stale, left_over[keys.data_ptr()] = left_over.get(keys.data_ptr(), queries), queries
        return attend(torch.cat([stale[:1], queries[1:]]), keys, *rest)

    monkeypatch.setattr(attention, "attend", overtaking)
    with pytest.raises(ArithmeticError, match="depends on the step before"):
        check_replays(fused, step)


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
        assert len({kernel["kernel"] for kernel in kernels}) == 14
        assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
        assert max(kernel["shared_bytes"] for kernel in kernels) <= kilobytes * 1024
