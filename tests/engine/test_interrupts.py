"""One caller's troubles are no other's."""

import signal
import sys
from itertools import count

import pytest
import torch

from redraft import Options
from redraft.errors import EngineLost
from redraft.utils import devices
from support import golden_llm

OPTIONS = {"max_tokens": 16, "ignore_eos": True, "decoder": "vanilla:steps=2"}


def test_ctrl_c_at_any_line_of_the_engine_ends_only_that_call():
    llm = golden_llm("llada2_moe")
    [expected] = llm.generate(["another thread's"], **OPTIONS)
    for line in count(0, 7):
        lines = count()

        def interrupt_there(frame, event, argument, lines=lines, line=line):
            if not any(part in frame.f_code.co_filename for part in ("redraft/engine", "redraft/decoding")):
                return None
            if event == "call" and frame.f_code.co_name != "<genexpr>" and next(lines) == line:
                signal.raise_signal(signal.SIGINT)

        llm.engine.add(other := llm.request("another thread's", Options(**OPTIONS)))
        interrupted = False
        try:
            sys.settrace(interrupt_there)
            llm.generate(["mine"], max_tokens=1)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(None)
        while llm.engine.step():
            pass
        assert other.result() == expected
        assert llm.engine.scheduler.free_tokens == llm.engine.scheduler.kv_tokens
        if not interrupted:
            break
    assert line > 100 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_drafts_gives_every_step_while_others_decode():
    llm = golden_llm("llada2_moe")
    alone, drafts = list(llm.drafts([1, 2], **OPTIONS)), llm.drafts([1, 2], **OPTIONS)
    first = next(drafts)
    llm.generate([[3]], **OPTIONS)
    assert list(map(str, [first, *drafts])) == list(map(str, alone)) and len(alone) > 3


def test_a_gpu_that_stays_broken_loses_the_engine(monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nmore")

    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with pytest.raises(EngineLost, match="illegal memory access"):
        devices.check_device(torch.device("cuda"))
