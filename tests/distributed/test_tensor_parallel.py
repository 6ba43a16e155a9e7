"""One model over several processes."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

from redraft import LLM, Options, RedraftError
from redraft.errors import EngineLost, KVLost
from short_of_memory import fail_on_long_steps
from support import ALL_FAMILIES, GOLDEN, golden_llm, mixed_jobs, run, wait_until
from traces import TRACES, check_trace

ENDLESS = {"max_tokens": 200, "ignore_eos": True, "decoder": "vanilla"}


@contextmanager
def split(family, ranks=2, **settings):
    llm = LLM(GOLDEN / family, **{"device": "cpu", "block_size": 8, "tensor_parallel": ranks} | settings)
    with llm:
        runner = llm.engine.runner
        yield llm
    assert all(rank.process.poll() is not None for rank in runner.ranks)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_two_ranks_give_the_golden_traces(family):
    names = [name for name, (own, _) in TRACES.items() if own == family]
    for attention in {TRACES[name][1]["params"].get("attention") for name in names}:
        with split(family, attention=attention) as llm:
            for name in names:
                if TRACES[name][1]["params"].get("attention") == attention:
                    check_trace(name, lambda *_, **__: llm)


def test_more_ranks_than_kv_heads_give_the_same_logits_batches_and_shared_prefixes():
    whole, ids = (
        golden_llm("llada2_moe"),
        load_file(GOLDEN / "llada2_moe/expected.safetensors")["input_ids"][0],
    )
    with split("llada2_moe", 4) as llm:
        torch.testing.assert_close(llm.logits(ids), whole.logits(ids), atol=1e-4, rtol=0)
        assert run(llm, mixed_jobs(3)) == run(whole, mixed_jobs(3))
        [cold], [warm] = (llm.generate([range(30)], max_tokens=8) for _ in range(2))
        assert warm.cached_tokens == 24 and warm == cold


def test_a_rank_that_dies_ends_the_job_and_the_other_ranks():
    with split("llada") as llm:
        with pytest.raises(RedraftError, match="features cache needs the whole model"):
            llm.generate(["a"], cache="features")
        first, second = (rank.process for rank in llm.engine.runner.ranks)
        drafts = llm.drafts([1, 2, 3], **ENDLESS)
        next(drafts)
        # Stopped first, so that the other is left waiting for it in a collective.
        second.send_signal(signal.SIGSTOP)
        threading.Timer(0.2, second.kill).start()
        with pytest.raises(EngineLost, match=r"rank 1 died \(Killed\)"):
            list(drafts)
        assert first.poll() is not None
        with pytest.raises(EngineLost, match="rank 1 died"):
            llm.generate(["a"])


def test_ranks_take_new_weights_and_keep_them_when_one_runs_out_of_memory():
    tensors = load_file(GOLDEN / "sdar/model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].flip(0)
    whole = LLM(GOLDEN / "sdar", device="cpu", block_size=8)
    whole.update_weights(tensors)
    job = [1, 2, 3], Options(24, regex="[a-z]{30}", repetition_penalty=1.2, top_logprobs=2)
    with split("sdar") as llm:
        with pytest.raises(RedraftError, match="lacks tensor"):
            llm.update_weights({})
        llm.update_weights(tensors)
        short, long = llm.request(*job), llm.request(range(100), Options(8))
        llm.engine.add(short)
        llm.engine.step()
        llm.engine.add(long)
        for _ in range(2):  # in a shared step, and then alone
            ranks = llm.engine.runner.ranks
            llm.engine.runner.apply(fail_on_long_steps)
            while llm.engine.runner.ranks is ranks:
                llm.engine.step()
            assert all(rank.process.poll() is not None for rank in ranks)
        with pytest.raises(KVLost, match="out of memory"):
            long.result()
        while not short.done:
            llm.engine.step()
        assert short.result().token_ids == run(whole, [job])[0].token_ids


def test_ctrl_c_in_mid_step_leaves_the_ranks_in_step():
    with split("sdar") as llm:
        expected, slow = llm.generate(["a"], max_tokens=8), llm.engine.runner.ranks[1].process
        slow.send_signal(signal.SIGSTOP)
        threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["something else"], max_tokens=8)
        slow.send_signal(signal.SIGCONT)
        assert llm.generate(["a"], max_tokens=8) == expected


def test_no_rank_outlives_a_killed_parent():
    program = (
        "import os, redraft; llm = redraft.LLM('tiny', device='cpu', tensor_parallel=2);"
        "print(*(rank.process.pid for rank in llm.engine.runner.ranks), flush=True); os.kill(os.getpid(), 9)"
    )
    pids = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE).stdout.split()
    assert len(pids) == 2
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, "may be 1, 2, 4$"),
        ({"tensor_parallel": 0}, "tensor_parallel"),
        ({"tensor_parallel": 2, "kv_tokens": 10**12}, "use fewer kv_tokens"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(RedraftError, match=message):
        LLM(GOLDEN / "sdar", device="cpu", **settings)
