from pathlib import Path
from typing import Annotated

from typer import Option


def convert(
    model: Annotated[str, Option(help="A Llama or Qwen model: a hub id or a folder.")],
    output: Annotated[Path, Option(help="A new folder.")],
    block_size: Annotated[int, Option(help="The block size that training will teach it.")] = 32,
    revision: Annotated[str | None, Option(help="A hub model's branch, tag or commit.")] = None,
) -> None:
    """Turn an autoregressive model into a block-diffusion one, ready for train."""
    from redraft.training.convert import convert

    convert(model, output, block_size, revision)
    print(f"Wrote {output}. Next: redraft distill, then redraft train.")
