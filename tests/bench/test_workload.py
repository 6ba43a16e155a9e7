import json

import pytest


def test_bench_counts_what_it_timed(redraft):
    report = json.loads(redraft("bench", "--model", "tiny", "--max-tokens", 64, "--batch", 2, "--json").out)
    assert (report["forwards_per_request"], report["tokens_per_forward"]) == (16, 4)
    assert report["tokens_per_second"] == pytest.approx(128 / report["seconds"])
    assert "did you mean" in redraft("bench", "--shape", "lada-8b").err
