"""Writes the experiments' data, and an untrained autoregressive model of tiny's size."""

import runpy
from pathlib import Path

from redraft.checkpoint.checkpoint import ASSETS
from redraft.checkpoint.writing import copy_description

TINY = runpy.run_path(str(Path(__file__).parents[1] / "tiny" / "prepare.py"))
RUN = Path("runs/papers")

TINY["write_problems"](RUN / "prompts.jsonl", "train", 8_000, seed=1)  # those that tiny was distilled on
TINY["write_problems"](RUN / "train.jsonl", "train", 100_000, seed=4)
copy_description(ASSETS / "tiny-base", RUN / "untrained")
causal = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "block_size": 1}
TINY["write_weights"](RUN / "untrained", TINY["CONFIG"] | causal)
