"""Writes both tasks' data, and for the second an untrained model of tiny's size with its own tokenizer."""

import runpy
from itertools import islice
from pathlib import Path

from functions import functions, with_tests

TINY = runpy.run_path(str(Path(__file__).parents[1] / "tiny" / "prepare.py"))
SPLIT = r"\n *| ?\p{L}+| ?\p{N}| ?[^\s\p{L}\p{N}]|\s"
WORDS, RUN = Path("runs/beyond/words"), Path("runs/beyond/functions")

for split, count in (("validation", 300), ("test", 1000)):
    TINY["write_problems"](WORDS / f"{split}.jsonl", split, count)
    TINY["write_rows"](RUN / f"{split}.jsonl", list(map(with_tests, islice(functions(split), count))))
TINY["write_problems"](WORDS / "prompts.jsonl", "train", 8_000, seed=1)
TINY["write_rows"](RUN / "prompts.jsonl", list(islice(functions("train", 1), 5000)))
rows = TINY["write_rows"](RUN / "train.jsonl", list(islice(functions("train"), 80_000)))
(RUN / "untrained").mkdir(exist_ok=True)
TINY["write_tokenizer"](RUN / "untrained", [text for row in rows[:5000] for text in row.values()], SPLIT)
TINY["write_weights"](RUN / "untrained", TINY["CONFIG"] | {"vocab_size": 832})
