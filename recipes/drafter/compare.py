"""Tokens per forward on the corpus's held-out answers, by drafter, number of passes and kind of input."""

import sys
from pathlib import Path

import torch

from redraft import DEFAULT_MODEL
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.drafter import choose_drafter
from redraft.checkpoint.weights import StoredWeights
from redraft.cli.progress import print_table
from redraft.training.drafter.corpus import Corpus
from redraft.training.drafter.initial import target_parts
from redraft.training.drafter.trainer import split_corpus
from redraft.training.drafter.validation import tokens_per_forward

ANSWERS = 64
SETTINGS = [(1, True), (2, False), (2, True), (3, False), (3, True)]

folder, *drafters = sys.argv[1:]
target = open_checkpoint(DEFAULT_MODEL)
parts = target_parts(target, StoredWeights(target.folder), torch.device("cpu"), torch.bfloat16)
table = []
for name in drafters:
    drafter = choose_drafter(name, target).load(target)
    corpus = Corpus(sorted(Path(folder).glob("*.safetensors")), drafter.target_layers)
    held_out = split_corpus(corpus, seed=0)[0][:ANSWERS]
    with torch.autocast("cpu", torch.bfloat16):
        for passes, hybrid in SETTINGS:
            figures = tokens_per_forward(drafter, parts, corpus, held_out, (4, 15), passes, hybrid)
            table.append(
                [name, "soft" if hybrid else "hard", str(passes), *(f"{each:.3f}" for each in figures)]
            )
print_table(["drafter", "input", "passes", "4 draft rows", "15 draft rows"], table, 2)
