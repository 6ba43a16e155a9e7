"""Fixtures' paths, and small models to test with."""

import json
import os
import shutil
import time
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from redraft import LLM, Options
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import StoredWeights
from redraft.decoding.canvas import Canvas
from redraft.decoding.decoder import Prediction
from redraft.decoding.grid import BlockGrid
from redraft.decoding.trace import Snapshot
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner

GOLDEN = Path(__file__).parent / "golden"
BENCHMARKS = Path(__file__).parents[2] / "shared" / "benchmarks"  # other people's data, so it may be absent
FAMILIES = ["llada", "llada_moe", "llada2_moe", "dream", "sdar", "a2d_qwen3"]
SEEDED = ["nemotron", "fast_dllm_v2"]
ALL_FAMILIES = [*FAMILIES, *SEEDED, "diffusion_gemma"]
DECODERS = [
    "vanilla:steps=3",
    "threshold:threshold=0.8",
    "factor",
    "spd",
    "hierarchical:threshold=0.9,low_threshold=0.4",
    "entropy",
    "dream:steps=5",
    "saber",
    "edit:max_post_steps=2",
    "redraft:accept=0.4,keep=0.5",  # so that blocks end before soft beliefs can blow rounding up
    "rdd:factor=0.3,rollbacks=2",
    "rdd:factor=1,recovery_factor=0.2",
]
MASK = 99
TORCHRUN = [
    "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]  # fmt: skip
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@cache
def golden_llm(family, **settings):
    return LLM(GOLDEN / family, **{"device": "cpu", "block_size": 8} | settings)


def load_shard(folder, rank, ranks, device="cpu"):
    """One rank's plain runner, in this process, with its weights left as they were read."""
    checkpoint = open_checkpoint(folder, block_size=8)
    config, device = checkpoint.config, torch.device(device)
    model = load_model(
        config,
        checkpoint.family.names,
        StoredWeights(folder),
        device,
        torch.float32,
        shard=Shard(rank, ranks),
    )
    return ModelRunner(model.requires_grad_(False), KVPool(model.config, 29, device, torch.float32))


@cache
def golden_traces(family):
    return json.loads((GOLDEN / family / "traces.json").read_text())


def edited_copy(family, folder, config=None, tensors=None):
    """A golden checkpoint with `config` merged into its own, and `tensors` applied to its weights."""
    shutil.copytree(GOLDEN / family, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    if tensors:
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors(weights)
        save_file(weights, folder / "model.safetensors")
    return folder


def random_llama(folder, seed=0, model_type="llama", **settings):
    """A small autoregressive checkpoint. Returns transformers' own model of it."""
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=144, hidden_size=64, intermediate_size=80, num_hidden_layers=2, head_dim=16,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256, eos_token_id=132,
        **settings,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(GOLDEN / "sdar" / name, folder)
    return model


def random_diffusion_gemma(folder, seed=0):
    """The fixture's tokenizer and vision tower, with other sizes. Returns transformers' own model of it."""
    import transformers

    shutil.copytree(GOLDEN / "diffusion_gemma", folder, dirs_exist_ok=True)
    raw = json.loads((folder / "config.json").read_text()) | {"canvas_length": 6}
    raw["text_config"] |= {
        "vocab_size": 421, "hidden_size": 40, "intermediate_size": 56, "moe_intermediate_size": 24,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1, "head_dim": 24,
        "global_head_dim": 48, "num_experts": 6, "top_k_experts": 3, "sliding_window": 7,
        "num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    }  # fmt: skip
    torch.manual_seed(seed)
    model = transformers.DiffusionGemmaForBlockDiffusion(transformers.DiffusionGemmaConfig(**raw))
    for name, tensor in model.state_dict().items():
        tensor.normal_(0, 0.3) if tensor.ndim > 1 else tensor.uniform_(0.5, 0.9 if "_norm" in name else 1.5)
    model.save_pretrained(folder)
    return model.eval()


def random_prompts(count, seed=0, longest=40):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 128, rng.integers(1, longest)).tolist() for _ in range(count)]


def blank_canvas(blocks, size=4, prompt=(1, 2), **settings):
    return Canvas(prompt, len(prompt) + blocks * size, BlockGrid(size, len(prompt)), MASK, **settings)


def run_scripted(decoder, canvas, script):
    """Decodes with `script(step, positions) -> (tokens, confidence)` for a model. Returns the trace."""
    decoding, trace = decoder.decode(canvas), []
    read = next(decoding)
    while read:
        tokens, confidence = (
            np.broadcast_to(each, read.positions.shape) for each in script(len(trace), read.positions)
        )
        confidence = confidence.astype(np.float32)
        prediction = Prediction(
            tokens, confidence, tokens, confidence, entropy=1 - confidence, margin=confidence
        )
        before, asked = Snapshot(canvas), read
        try:
            read = decoding.send(prediction)
        except StopIteration:
            read = None
        trace.append(before.step(asked, prediction))
    return trace


def mixed_jobs(count):
    settings = zip(random_prompts(count), cycle(DECODERS), cycle([0, 1, 0, 0.7, 0]), strict=False)
    return [
        (
            prompt,
            Options(max_tokens=9 + 2 * index, decoder=decoder, temperature=temperature, seed=index, top_k=9),
        )
        for index, (prompt, decoder, temperature) in enumerate(settings)
    ]


def run(llm, jobs):
    return [result for _, result in sorted(llm.run(llm.request(*job) for job in jobs))]


def wait_until(condition):
    deadline = time.monotonic() + 60  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
