"""Writes the tiny models' data, and an untrained checkpoint with a tokenizer fitted to it."""

import json
import sys
from itertools import islice
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file

from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.tokenizer import byte_level_splitter
from redraft.checkpoint.weights import RandomWeights, read_all
from redraft.evaluation.word_problems import problems
from redraft.models.families import family_of
from redraft.utils.files import write_json, write_text

CONTROL = ["<|endoftext|>", "<|mask|>", "<|user|>", "<|assistant|>"]
# The space makes a question's first name the same token as its later mentions.
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}<|assistant|>{{ message.content }}<|endoftext|>"
    "{% else %}<|user|> {{ message.content | trim }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Digits stay apart, so that arithmetic is learnt by column.
SPLIT = r" ?\p{L}+| ?\p{N}|'s| ?[^\s\p{L}\p{N}]\n?|\s"
CONFIG = {
    "architectures": ["SDARForCausalLM"],
    "model_type": "sdar",
    "vocab_size": 1536,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": True,
    "block_size": 32,
    "eos_token_id": 0,
    "mask_token_id": 1,
    "torch_dtype": "float16",
}


def write_problems(path, split, count, seed=0):
    rows = [
        {"prompt": each.question, "response": each.solution} for each in islice(problems(split, seed), count)
    ]
    return write_rows(path, rows)


def write_rows(path, rows):
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return rows


def write_tokenizer(folder, texts, split=SPLIT):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level_splitter(split)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=CONTROL,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": CONTROL[0], "mask_token": CONTROL[1], "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})


def write_weights(folder, config=CONFIG):
    family = family_of(config)
    weights = RandomWeights(published_shapes(family.configure(config), family.names), torch.float16)
    save_file(read_all(weights), folder / "model.safetensors")
    write_json(folder / "config.json", config)


def main(folder):
    untrained = folder / "untrained"
    untrained.mkdir(parents=True, exist_ok=True)
    rows = write_problems(folder / "train.jsonl", "train", 400_000)
    write_problems(folder / "validation.jsonl", "validation", 256)
    write_problems(folder / "prompts.jsonl", "train", 8_000, seed=1)
    write_problems(folder / "rehearsal.jsonl", "train", 24_000, seed=2)
    write_tokenizer(untrained, [text for row in rows[:20_000] for text in row.values()])
    write_weights(untrained)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
