"""How far each precision strays from float32 on real text: quantization.py TEXT.jsonl [MODEL] [ROWS]

A row's text is its string fields, joined. On a CPU, the GPU's formats run through their reference ops.
"""

import sys
from functools import partial
from pathlib import Path

import torch

from redraft import LLM
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.weights import StoredWeights
from redraft.data.rows import read_rows
from redraft.models.layers import Projection
from redraft.quantization import methods
from redraft.runner.model_runner import ModelRunner


def weights_only(name, mode):
    def finish(path, module):
        quantized = isinstance(module, Projection)
        return methods()[mode].at(path).load(module, torch.float32) if quantized else module

    llm = LLM(name, dtype="float32", fused=False)
    source = llm.checkpoint
    model = load_model(
        llm.config, source.family.names, StoredWeights(source.folder), llm.device, llm.dtype, finish
    )
    llm.engine.runner = ModelRunner(model, llm.engine.runner.pool)
    return llm


def precisions(name):
    """Each precision's label, and how to load it."""
    native = {mode or "auto": partial(LLM, name, quantize=mode) for mode in (None, "int8", "int4")}
    return native | {
        f"{mode}, GPU format": partial(weights_only, name, mode) for mode in ("int8", "fp8", "int4")
    }


def main(path, name="HuggingFaceTB/SmolLM2-135M-Instruct", rows=60):
    exact = LLM(name, dtype="float32")
    texts = ["\n".join(v for v in row.fields.values() if isinstance(v, str)) for row in read_rows(Path(path))]
    prompts = [exact.tokenizer.encode(text) for text in texts[: int(rows)]]
    expected, count = [exact.logits(ids).log_softmax(dim=-1) for ids in prompts], sum(map(len, prompts))
    for label, load in precisions(name).items():
        llm, agreeing, divergence = load(), 0, 0
        for ids, theirs in zip(prompts, expected, strict=True):
            ours = llm.logits(ids).log_softmax(dim=-1)
            agreeing += (ours.argmax(dim=-1) == theirs.argmax(dim=-1)).sum().item()
            divergence += (theirs.exp() * (theirs - ours)).sum().item()
        print(
            f"{label:18} top-1 {agreeing / count:.1%}, KL {divergence / count:.4f}, {count} tokens",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
