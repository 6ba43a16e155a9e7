"""The fused step against the plain one, on a GPU or under Triton's interpreter. Needs no pytest."""

import json
import os
import shutil
import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file

from gpu.kernel_checks import DEVICE, DTYPES, MODES
from open_rows import open_logits
from redraft import LLM, Options
from redraft.decoding.tree import ROOT, DraftTree
from redraft.runner.kv_cache import KVPool
from redraft.runner.packing import pack_text
from redraft.runner.triton_runner import TritonRunner
from redraft.runner.warmup import fastest_runner, trial_step
from support import ALL_FAMILIES, FAMILIES, GOLDEN, load_shard, mixed_jobs, random_llama, run
from traces import TRACES, check_trace

ON_GPU = DEVICE.type == "cuda"


def unpacked_llm(family, **settings):
    return LLM(GOLDEN / family, device=DEVICE, block_size=8, fused=False, **settings)


@cache
def fused_llm(family, **settings):
    llm = unpacked_llm(family, **settings)
    llm.engine.runner = TritonRunner(llm.engine.runner.model, llm.engine.runner.pool)
    return llm


def passes_its_trial(family, dtype, quantize):
    plain = unpacked_llm(
        family, dtype=dtype, quantize=quantize, kv_tokens=None if ON_GPU else 29
    ).engine.runner
    assert isinstance(fastest_runner(plain), TritonRunner)


@torch.inference_mode()
def shard_equals_the_plain_one(family, rank):
    """Doubling stands in for the sum over ranks, which both paths must take at the same places."""
    plain = load_shard(GOLDEN / family, rank, 2, DEVICE)
    fused, step = TritonRunner(plain.model, plain.pool), trial_step(plain.model.config, 11, 11, 6)
    for runner in (plain, fused):
        runner.sum_shards_with(lambda part: 2 * part)
    for _ in range(1 + bool(step.conditioning)):  # the second is shown what the first made
        torch.testing.assert_close(fused.run(step)[1], plain.run(step)[1], atol=1e-3, rtol=0)


def gives_golden_logits(family):
    golden = {name: rows[0] for name, rows in load_file(GOLDEN / family / "expected.safetensors").items()}
    ids, near = golden["input_ids"], partial(torch.testing.assert_close, atol=1e-3, rtol=0)
    if family == "diffusion_gemma":
        canvas, previous = golden["canvas_ids"], golden["self_conditioning_logits"]
        near(open_logits(fused_llm(family), ids[:3], canvas), golden["logits_short_context"])
        near(open_logits(fused_llm(family), ids, canvas, previous), golden["logits_self_conditioned"])
    elif family == "nemotron":
        near(open_logits(fused_llm(family), ids[:24], ids[24:]), golden["logits"][24:])
        near(open_logits(fused_llm(family), ids[:24], ids[24:], adapter=True), golden["logits_lora"][24:])
    else:
        llm = fused_llm(family)
        llm.reset_prefix_cache()
        hidden = llm.engine.runner.run(pack_text(ids.tolist(), llm.config))[1]
        near(llm.engine.runner.model.logits(hidden).cpu(), golden["logits"])


@torch.inference_mode()
def routes_within_capacity():
    """LLaDA2.2, in a step that scores only some of a block."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(shutil.copytree(GOLDEN / "llada2_moe", folder, dirs_exist_ok=True)) / "config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"expert_capacity": 5, "block_size": 8})
        )
        plain = LLM(folder, device=DEVICE, fused=False).engine.runner
    assert plain.model.config.moe.capacity == 5
    step = trial_step(plain.model.config, 13, 13, 3)
    torch.testing.assert_close(
        TritonRunner(plain.model, plain.pool).run(step)[1], plain.hidden(step), atol=1e-3, rtol=0
    )


@torch.inference_mode()
def large_steps_take_8_bits(family, quantize):
    """They stay near the 16-bit result, and differ from it."""
    with patch("redraft.quantization.fp8.Fp8.unmet_need", return_value=None):  # the interpreter has it
        plain = unpacked_llm(family, quantize=quantize).engine.runner
    pool, step = KVPool(plain.model.config, 32, DEVICE, DTYPES[1]), trial_step(plain.model.config, 13, 13, 13)
    with patch("redraft.runner.triton_products.MANY_POSITIONS", 8):
        narrow, wide = (
            TritonRunner(plain.model, pool, eight_bit=each).run(step)[1] for each in (True, False)
        )
    assert 1e-3 < ((narrow - wide).float().norm(dim=-1) / wide.float().norm(dim=-1)).median() < 0.3


def serves_from_the_graphs_that_it_prepared():
    llm = unpacked_llm("sdar", prefix_cache=False)
    jobs = [(prompt, Options(max_tokens=4, decoder="vanilla:steps=1")) for prompt in ([1] * 3, [2] * 9)]
    expected = run(llm, jobs)
    llm.engine.runner = runner = TritonRunner(llm.engine.runner.model, llm.engine.runner.pool)
    runner.prepare_to_serve(32)
    with (
        patch.object(runner, "_capture", side_effect=AssertionError),
        patch("redraft.runner.triton_runner.StepBuffers", side_effect=AssertionError),
    ):
        assert run(llm, jobs) == expected


def drafts_as_the_plain_path_decodes():
    with tempfile.TemporaryDirectory() as folder:
        random_llama(Path(folder))
        llm = LLM(folder, device=DEVICE, fused=False, prefix_cache=False)
    prompt, options = [5, 6, 7] * 9, {"max_tokens": 64 if ON_GPU else 6, "ignore_eos": True}
    [expected] = llm.generate([prompt], decoder="autoregressive", **options)
    llm.engine.runner = TritonRunner(llm.engine.runner.model, llm.engine.runner.pool)
    # A wrong branch first, so that the right one's keys and values must be moved.
    right = expected.token_ids
    request = llm.request(prompt, Options(decoder="speculative:adaptive=false", **options))
    llm.engine.add(request)
    llm.engine.step()
    tree = DraftTree()
    for parent, token in [(ROOT, right[1] ^ 1), (ROOT, right[1]), (0, right[2]), (1, right[2])]:
        tree.add(parent, token, 0.5)
    vars(request.read.tree).update(vars(tree))
    llm.engine.step()
    assert request.canvas.path == [1, 3]
    while llm.engine.step():
        pass
    assert request.result().token_ids == right


class TeacherForced:
    """Decodes by the plain path, and puts each of its steps to the fused one too, in a pool of its own.

    On random weights rounding can flip a token, after which two free runs have nothing left to compare.
    """

    def __init__(self, plain, graphs):
        self.plain, self.run_plain, self.rows = plain, plain.run, 0
        pool = KVPool(plain.model.config, plain.kv_tokens, DEVICE, plain.pool.dtype)
        pool.memory.fill_(torch.nan)
        self.fused = TritonRunner(plain.model, pool, graphs)

    @torch.inference_mode()
    def run(self, step):
        expected, expected_hidden = self.run_plain(step)
        reduced, hidden = self.fused.run(step)
        head = self.plain.model.logits
        torch.testing.assert_close(head(hidden), head(expected_hidden), atol=2e-3, rtol=0)
        # From the fused path's own hidden states, so that no token hangs on the layers' rounding.
        own = self.plain.reduce(hidden, step.sampling, True, step.edits, step.tempering)
        np.testing.assert_allclose(reduced, own, atol=1e-3, rtol=0)
        self.rows += len(hidden)
        return expected, expected_hidden


def own_jobs(family):
    """Requests that differ in their rows' roles, with one whose logits are edited."""
    own = "entropy_bound:steps=2" if family == "diffusion_gemma" else "threshold:threshold=0.01"
    jobs = [([5] * 11, Options(4, own, seed=0)), ([6, 7], Options(4, own, repetition_penalty=1.3, seed=1))]
    return jobs + [([8, 9, 10], Options(3, "speculative"))] * (family == "nemotron")


def mixed_batch(family, count):
    """Padded buffers are reused from step to step, graphs replay them, and neither changes any logit."""
    edited = Options(4, "vanilla:steps=2", regex="[a-z]{2}", repetition_penalty=1.3, top_logprobs=2)
    jobs = [*mixed_jobs(count), ([1, 2, 3], edited)] if family in FAMILIES else own_jobs(family)
    llm = unpacked_llm(family, prefix_cache=False, kv_tokens=4096)
    for graphs in {False, ON_GPU}:
        forced = TeacherForced(llm.engine.runner, graphs)
        with patch.object(llm.engine.runner, "run", forced.run):
            results = run(llm, jobs)
        assert forced.rows >= sum(len(result.token_ids) for result in results[:-1]) > 0


# The interpreter takes about a second for a forward, so it gets a sample of what a GPU does.
NEW_ROLES = ["nemotron", "diffusion_gemma"]
trials = [("llada_moe", "float32", None), ("a2d_qwen3", "float32", "int8"), ("llada2_moe", "float32", "int4")]
trials += [("nemotron", "float32", "int8"), ("diffusion_gemma", "float32", "int4")]
traces = ["llada2_moe-spd_0.0_block16", "dream-threshold_0.6_dual", "diffusion_gemma-tool_response_eos"]
traces += ["nemotron-threshold_0.7_seed_eos", "fast_dllm_v2-threshold_0.7_short_prompt"]
batches = [("sdar", 2)]
if ON_GPU:
    trials = [(family, "bfloat16", None) for family in ALL_FAMILIES]
    trials += [("llada2_moe", "bfloat16", mode) for mode in MODES] + [("diffusion_gemma", "bfloat16", "int4")]
    batches = [(family, 24) for family in FAMILIES]
if ON_GPU or os.environ.get("REDRAFT_ALL_TRACES"):
    traces = list(TRACES)
batches += [(family, 0) for family in NEW_ROLES]
shards = product(["llada2_moe", *NEW_ROLES], range(not ON_GPU, 2))

CHECKS = {
    "serving": serves_from_the_graphs_that_it_prepared,
    "drafting": drafts_as_the_plain_path_decodes,
    "capacity": routes_within_capacity,
    **{f"logits-{family}": partial(gives_golden_logits, family) for family in [*NEW_ROLES, "fast_dllm_v2"]},
    **{f"trace-{name}": partial(check_trace, name, fused_llm) for name in traces},
    **{"trial-{}-{}-{}".format(*case): partial(passes_its_trial, *case) for case in trials},
    **{f"8-bit-{mode}": partial(large_steps_take_8_bits, "llada2_moe", mode) for mode in MODES[1:]},
    **{"shard-{}-{}".format(*case): partial(shard_equals_the_plain_one, *case) for case in shards},
    **{f"batch-{family}": partial(mixed_batch, family, count) for family, count in batches},
}
