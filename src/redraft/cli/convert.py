from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli.flags import Revision


def convert(
    model: Annotated[str, Option(help="A Llama or Qwen model: a hub id or a folder.")],
    output: Annotated[Path, Option(help="A new folder.")],
    block_size: Annotated[int, Option(help="The block size that training will teach it.")] = 32,
    revision: Revision = None,
) -> None:
    """Turn an autoregressive model into a block-diffusion one, ready for train."""
    from redraft.training.convert import convert

    convert(model, output, block_size, revision)
    print(f"Wrote {output}. Next: redraft distill, then redraft train.")
