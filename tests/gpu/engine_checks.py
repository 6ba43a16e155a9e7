"""The fused step against the plain one, on a GPU or under Triton's interpreter. Needs no pytest."""

import tempfile
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from gpu.kernel_checks import DEVICE, MODES
from redraft import LLM, Options
from redraft.decoding.tree import ROOT, DraftTree
from redraft.runner.kv_cache import KVPool
from redraft.runner.packing import pack_text
from redraft.runner.triton_runner import TritonRunner
from redraft.runner.warmup import fastest_runner
from support import FAMILIES, GOLDEN, load_shard, mixed_jobs, random_llama, run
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


def shard_equals_the_plain_one(rank):
    """Doubling stands in for the sum over ranks, which both paths must take at the same places."""
    plain = load_shard(GOLDEN / "llada2_moe", rank, 2, DEVICE)
    fused = fastest_runner(plain)
    assert isinstance(fused, TritonRunner)
    for runner in (plain, fused):
        runner.sum_shards_with(lambda part: 2 * part)
    step = pack_text(range(11), plain.model.config)
    fused.run(step)
    with torch.inference_mode():
        torch.testing.assert_close(
            fused.forward(fused.stage(step))[:11], plain.hidden(step), atol=1e-3, rtol=0
        )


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
        head = self.plain.model.head
        torch.testing.assert_close(head(hidden), head(expected_hidden), atol=2e-3, rtol=0)
        # From the fused path's own hidden states, so that no token hangs on the layers' rounding.
        own = self.plain.reduce(hidden, step.sampling, True, step.edits)
        np.testing.assert_allclose(reduced, own, atol=1e-3, rtol=0)
        self.rows += len(hidden)
        return expected, expected_hidden


def mixed_batch(family, count):
    """Padded buffers are reused from step to step, graphs replay them, and neither changes any logit."""
    edited = Options(4, "vanilla:steps=2", regex="[a-z]{2}", repetition_penalty=1.3, top_logprobs=2)
    jobs = [*mixed_jobs(count), ([1, 2, 3], edited)]
    llm = unpacked_llm(family, prefix_cache=False, kv_tokens=4096)
    for graphs in {False, ON_GPU}:
        forced = TeacherForced(llm.engine.runner, graphs)
        with patch.object(llm.engine.runner, "run", forced.run):
            results = run(llm, jobs)
        assert forced.rows >= sum(len(result.token_ids) for result in results[:-1]) > 0


# The interpreter takes seconds for a forward, so it gets a sample of what a GPU does.
trials = [("llada_moe", "float32", None), ("a2d_qwen3", "float32", "int8"), ("llada2_moe", "float32", "int4")]
traces, batches = ["llada2_moe-spd_0.0_block16", "dream-threshold_0.6_dual"], [("sdar", 2)]
if ON_GPU:
    trials = [(family, "bfloat16", None) for family in FAMILIES] + [
        ("llada2_moe", "bfloat16", m) for m in MODES
    ]
    traces, batches = TRACES, [(family, 24) for family in FAMILIES]

CHECKS = {
    "serving": serves_from_the_graphs_that_it_prepared,
    "drafting": drafts_as_the_plain_path_decodes,
    **{f"trace-{name}": partial(check_trace, name, fused_llm) for name in traces},
    **{"trial-{}-{}-{}".format(*case): partial(passes_its_trial, *case) for case in trials},
    **{f"shard-{rank}": partial(shard_equals_the_plain_one, rank) for rank in range(not ON_GPU, 2)},
    **{f"batch-{family}": partial(mixed_batch, family, count) for family, count in batches},
}
