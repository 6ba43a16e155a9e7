import json
import time
from dataclasses import replace
from typing import Annotated

from typer import Option

from redraft.cli.flags import Cache, Decoder, ModelFlags
from redraft.errors import require


def bench(
    source: ModelFlags,
    shape: Annotated[
        str | None, Option(help="Random weights, such as llada-8b, diffusiongemma-26b or llada-small.")
    ] = None,
    prompt_tokens: int = 128,
    max_tokens: int = 128,
    batch: int = 1,
    repeats: int = 3,
    decoder: Decoder = None,
    cache: Cache = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time the engine on random prompts, by default with 8 steps a block."""
    from redraft.bench.workload import Workload, experts_touched, time_workload
    from redraft.checkpoint.shapes import SHAPE_PREFIX
    from redraft.decoding import parse_decoder

    require(not (source.model and shape), "give --model or --shape, not both")
    workload, parsed = Workload(prompt_tokens, max_tokens, batch, repeats), decoder and parse_decoder(decoder)
    start = time.perf_counter()
    model = SHAPE_PREFIX + shape if shape else source.model
    llm = replace(source, model=model, max_batch=max(batch, source.max_batch)).load()
    parsed = parsed or parse_decoder(f"{'entropy_bound' if llm.config.uniform_noise else 'vanilla'}:steps=8")
    report = {
        "model": llm.checkpoint.name,
        "dtype": str(llm.dtype).removeprefix("torch."),
        "quantize": llm.quantize,
        "path": llm.engine.runner.name,
        **llm.machine,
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
