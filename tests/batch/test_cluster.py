"""distill and eval on a real Ray cluster, on loopback."""

import json
from itertools import islice
from pathlib import Path

import pytest

from redraft.evaluation.word_problems import problems
from support import write_rows


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Without a cluster file at home, Ray's head asks the cloud providers' metadata services where it is.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        import ray
        from ray.cluster_utils import Cluster

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        local = Cluster(
            True,
            head_node_args={
                "num_cpus": 2,
                "num_gpus": 0,
                "include_dashboard": False,
                "object_store_memory": 10**8,
            },
        )
        patch.setenv("RAY_ADDRESS", local.address)
        yield ray
        ray.shutdown()
        local.shutdown()


def test_two_workers_give_what_one_process_gives(cluster, redraft):
    write_rows(
        Path("p.jsonl"),
        [{"prompt": each.question, "answer": each.answer} for each in islice(problems("train"), 12)],
    )
    distill = [
        "distill",
        "--model",
        "tiny",
        "--prompts",
        "p.jsonl",
        "--decoder",
        "spd",
        "--dtype",
        "float32",
        "--max-batch",
        2,
    ]
    assert redraft(*distill, "--output", "here.jsonl").status == 0
    assert redraft(*distill, "--output", "there.jsonl", "--ray", "--workers", 2).status == 0
    assert Path("there.jsonl").read_text() == Path("here.jsonl").read_text()

    assert (
        redraft("eval", "--model", "tiny", "--data", "p.jsonl", "--ray", "--output", "out.json").status == 0
    )
    assert json.loads(Path("out.json").read_text())["runs"][0]["metrics"]["accuracy"] > 80
    assert (
        "room for 2 workers"
        in redraft("eval", "--model", "tiny", "--data", "p.jsonl", "--ray", "--workers", 3).err
    )
    assert redraft("eval", "--model", "tiny", "--data", "p.jsonl", "--ray", "--dtype", "int3").err.endswith(
        "float16\n"
    )
