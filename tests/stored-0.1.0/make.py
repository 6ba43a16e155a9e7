"""Wrote the files in this folder. Run it here, with Redraft 0.1.0 (commit aaaf033) on the path."""

import json
import shutil
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path

import torch
import transformers
from typer.main import get_command

import redraft as package
from redraft import LLM
from redraft.cli import app, main
from redraft.cli.flags import ModelFlags
from redraft.decoding import DECODERS
from redraft.training.recipe import Recipe, load_recipe
from redraft.training.trainer import Trainer

GOLDEN = Path("../golden")
SHORT = {"batch_size": 2, "learning_rate": 3e-3, "precision": "float32", "device": "cpu"}
RUNS = {
    "sdar": {"objective": "oput", "block_size": 4},
    "llada": {"objective": "masked"},
    "dream": {"objective": "mdlm"},
    "llada2_moe": {"objective": "oput", "block_size": 8, "windows": [1, 2], "focus": 0.3},
    "llada_moe": {"objective": "dparallel", "lora_rank": 0},
    "a2d_qwen3": {"objective": "uniform", "attention": "block_causal", "block_size": 4},
}
QUESTION = "Mia has 14 apples. She buys 9 more. Then she gives 5 to Tom. How many are left?"


def redraft(*arguments):
    sys.argv = ["redraft", *arguments]
    with suppress(SystemExit):
        main()


def write(name, value):
    Path(name).write_text(json.dumps(value) + "\n")


def losses(output, **settings):
    return (step.loss for step in Trainer(load_recipe(output=output, **SHORT | settings)).run())


words = ("a", "hello", "this is long", "b c", "7", "the answer is 12")
rows = [{"prompt": f"say {word}", "response": word * 2} for word in words]
Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
runs = {}
for family, own in RUNS.items():
    settings = SHORT | own | {"data": "data.jsonl", "steps": 10}
    runs[family] = {"settings": settings, "losses": [*losses("run", model=str(GOLDEN / family), **settings)]}
    shutil.rmtree("run")
write("losses.json", runs)

# A converted checkpoint, and a fine-tune of all its weights that stopped after step 2 of 5.
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=144, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1,
    max_position_embeddings=256, eos_token_id=132, tie_word_embeddings=True, initializer_range=0.3,
)  # fmt: skip
transformers.LlamaForCausalLM(config).save_pretrained("llama")
for name in ("tokenizer.json", "tokenizer_config.json"):
    shutil.copy(GOLDEN / "sdar" / name, "llama")
redraft("convert", "--model", "llama", "--output", "converted", "--block-size", "4")
shutil.rmtree("llama")
settings = SHORT | {"model": "converted", "data": "data.jsonl", "objective": "masked", "steps": 5}
run = losses("run", save_every=2, **settings)
list(islice(run, 2))
shutil.copytree("run", "fine-tuned", ignore=shutil.ignore_patterns("tensorboard"))
tokens = {
    name: LLM(name, dtype="float32").generate("say a", max_tokens=12, ignore_eos=True)[0].token_ids
    for name in ("converted", "fine-tuned")
}
write("fine-tune.json", {"settings": settings, "later_losses": list(run), "tokens": tokens})
shutil.rmtree("run")

write("prompts.jsonl", {"prompt": QUESTION})
redraft("distill", "--model", "tiny-base", "--prompts", "prompts.jsonl", "--output", "distilled.jsonl")
redraft("generate", "--model", "tiny", "--dtype", "float32", QUESTION, "--trace", "trace.json")
with Path("bench.json").open("w") as file, redirect_stdout(file):
    redraft("bench", "--model", "tiny", "--prompt-tokens", "8", "--max-tokens", "24", "--json")

commands = get_command(app).commands
names = {
    "package": package.__all__,
    "methods": ["generate", "chat", "stream", "drafts", "run", "request", "logits"],
    "settings": asdict(ModelFlags()),
    "options": asdict(package.Options()),
    "result": [field.name for field in fields(package.Result)],
    "recipe": [field.name for field in fields(Recipe)],
    "decoders": [str(cls()) for cls in DECODERS.values()],
    "flags": {
        name: [flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if "--" in flag]
        for name, command in commands.items()
    },
}
del names["settings"]["model"]
write("names.json", names)
