"""How far each precision strays from float32: quantization.py TEXT.jsonl [MODEL] [ROWS] [LABEL ...]

A row's text is its string fields, joined. On a CPU, the GPU's formats run through their reference ops,
and are not calibrated.
"""

import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from redraft import LLM
from redraft.checkpoint.quantized_weights import open_weights
from redraft.cli.flags import ModelFlags
from redraft.cli.quantize import quantize
from redraft.data.rows import read_rows
from redraft.engine_setup import describe, plan_runner
from redraft.models.layers import Projection
from redraft.quantization import methods


def weights_only(name, mode):
    llm = LLM(name, dtype="float32", fused=False)
    planned = plan_runner(*describe(name, dtype="float32", fused=False))
    quantized = replace(planned, method=methods()[mode])  # fp8 is otherwise refused off a GPU
    llm.engine.runner.replace_model(quantized.load_model(open_weights(llm.checkpoint)))
    return llm


def calibrated(name):
    """Afresh, and not from the cache."""
    with tempfile.TemporaryDirectory() as folder:
        began, began_cpu = time.perf_counter(), time.process_time()
        quantize(ModelFlags(model=name), Path(folder))
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - began_cpu
        print(f"calibrating took {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU time")
        return LLM(folder)


def precisions(name):
    """Each precision's label, and how to load it."""
    native = {mode or "auto": partial(LLM, name, quantize=mode) for mode in (None, "int8")}
    native["int4"] = partial(calibrated, name)
    native["int4, uncalibrated"] = partial(LLM, name, quantize="int4", calibrate=False)
    for_gpus = {f"{mode}, GPU format": partial(weights_only, name, mode) for mode in ("int8", "fp8", "int4")}
    return native | for_gpus


def int4_bits(name, model):
    """The mean for each weight of the MLPs, and of all linear modules."""
    checkpoint, settings = describe(name, quantize="int4")
    method = plan_runner(checkpoint, settings).fitted_method(open_weights(checkpoint))
    sizes = {
        path: each.weight.numel() for path, each in model.named_modules() if isinstance(each, Projection)
    }
    for paths in ([path for path in sizes if ".mlp." in path], sizes):
        yield sum(sizes[path] * method.at(path).bits(torch.float32) for path in paths) / sum(
            map(sizes.get, paths)
        )


def main(path, name="HuggingFaceTB/SmolLM2-135M-Instruct", rows=60, *labels):
    exact = LLM(name, dtype="float32", fused=False)
    texts = ["\n".join(v for v in row.fields.values() if isinstance(v, str)) for row in read_rows(Path(path))]
    prompts = [exact.tokenizer.encode(text) for text in texts[: int(rows)]]
    expected, count = [exact.logits(ids).log_softmax(dim=-1) for ids in prompts], sum(map(len, prompts))
    in_mlps, overall = int4_bits(name, exact.engine.runner.model)
    print(f"int4 has {in_mlps:.2f} bits a weight in MLPs, and {overall:.2f} in all linear modules")
    loaders = precisions(name)
    for label in labels or loaders:
        llm, agreeing, divergence = loaders[label](), 0, 0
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
