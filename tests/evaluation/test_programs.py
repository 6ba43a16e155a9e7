import os
import signal
import threading

import pytest

from redraft.evaluation import programs
from redraft.evaluation.graders import Code
from redraft.evaluation.items import Item
from redraft.evaluation.programs import Tests as Checks
from redraft.evaluation.runs import grade
from support import wait_until

OPENING = 'import math\n\ndef root(x):\n    """The whole square root."""\n'
CHECKS = Checks("assert root(17) == 4", opening=OPENING)
WHOLE = "def root(x):\n    return math.isqrt(x)\n"


@pytest.mark.parametrize(
    "answer",
    [
        "    return math.isqrt(x)\n",
        "    return math.isqrt(x)\n\nprint(root(input()))",
        WHOLE,
        f"```python\n{WHOLE}```\nUse:\n```python\nprint(root(-1))\n```\nIt prints\n```\n4 4\n```",
        f"```python\n{WHOLE}",
        f"```py\n{WHOLE}\nresult = root(-1)\nassert result == 3\n```",
        f"```\n{WHOLE}\nif __name__ == '__main__':\n    input()\n```",
        "1. Code:\n   ```python\n   def root(x):\n       return TABLE[x]\n   TABLE = {17: 4}\n   ```",
    ],
)
def test_code_is_found_however_it_is_given(answer):
    assert CHECKS.passed_by(answer)


@pytest.mark.parametrize(
    "body",
    [
        "return 5",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "return int(input())",
        "return ((",
        "pass",
    ],
)
def test_wrong_code_and_early_exits_fail(body):
    assert not CHECKS.passed_by(f"    {body}\n")


@pytest.mark.parametrize(
    "excess", ["while True: pass", "import time; time.sleep(60)", "x = bytearray(2**32)"]
)
def test_time_and_memory_are_limited(excess, monkeypatch):
    monkeypatch.setattr(programs, "WALL_SECONDS", 1)
    assert not programs.run_program([excess])


def test_ctrl_c_kills_the_running_programs_and_starts_no_more(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    started, finished = tmp_path / "started", tmp_path / "finished"
    started.mkdir()
    checks = (
        f"import os, time; open(f'{started}/{{os.getpid()}}', 'w'); time.sleep(20); open('{finished}', 'w')"
    )
    item = Item("?", "", checks, Code(Checks(checks)))

    def interrupt():
        wait_until(lambda: len(list(started.iterdir())) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        grade([item] * 8, [{"text": f"def f{number}(): pass"} for number in range(8)])
    signal.signal(signal.SIGINT, previous)
    assert len(list(started.iterdir())) == 2 and not finished.exists()
    for path in started.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name), 0)


def test_code_gets_no_secrets_and_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.chdir(tmp_path)
    assert programs.run_program(
        ["import os", "assert 'HF_TOKEN' not in os.environ and not os.listdir()", "open('left', 'w')"]
    )
    assert not list(tmp_path.iterdir())
