import json
import time
from typing import Annotated

from typer import Option

from redraft.cli import shared
from redraft.errors import require


def bench(
    model: shared.Model = None,
    shape: Annotated[
        str | None,
        Option(help="Random weights: llada-8b, dream-7b, llada2-mini, llada-small or llada2-mini-3."),
    ] = None,
    prompt_tokens: int = 128,
    max_tokens: int = 128,
    batch: int = 1,
    repeats: int = 3,
    decoder: shared.Decoder = "vanilla:steps=8",
    cache: shared.Cache = None,
    block_size: shared.BlockSize = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    quantize: shared.Quantize = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time the engine on random prompts, with a fixed number of steps."""
    from redraft.benchmark import Workload, describe_machine, experts_touched, time_workload
    from redraft.decoding import parse_decoder
    from redraft.models.shapes import SHAPE_PREFIX

    require(not (model and shape), "give --model or --shape, not both")
    workload, parsed = (
        Workload(prompt_tokens, max_tokens, batch, repeats),
        parse_decoder(decoder or "vanilla"),
    )
    start = time.perf_counter()
    llm = shared.load(
        SHAPE_PREFIX + shape if shape else model,
        device=device,
        dtype=dtype,
        quantize=quantize,
        block_size=block_size,
        max_batch=batch,
    )
    report = {
        "model": llm.checkpoint.name,
        "dtype": str(llm.dtype).removeprefix("torch."),
        "quantize": llm.quantize,
        "path": llm.engine.runner.name,
        **describe_machine(llm.device),
        "decoder": str(parsed),
        **vars(workload),
        "load_seconds": time.perf_counter() - start,
    }
    report |= time_workload(llm, workload, decoder=parsed, cache=cache)
    report["experts_per_block"] = experts_touched(llm)
    if as_json:
        print(json.dumps({"format_version": 1} | report))
        return
    for key, value in report.items():
        if value is not None:
            print(f"{key.replace('_', ' '):22}{f'{value:,.3f}' if isinstance(value, float) else value}")
