"""Whether a request can run on a model at all, and how much canvas it takes."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.decoding import Decoder
from redraft.decoding.grid import BlockGrid
from redraft.engine.options import Options
from redraft.engine.suitability import choose_decoder, routing_block
from redraft.errors import require
from redraft.models.config import ModelConfig

# A bidirectional model's canvas costs memory and changes the answer, so its default is short.
DEFAULT_MAX_TOKENS = {"block_causal": 2048, "full": 256}


class Extent(NamedTuple):
    max_tokens: int
    length: int  # of the canvas: whole blocks, unless a suffix fixes where the answer ends
    grid: BlockGrid
    suffix: list[int]
    decoder: Decoder


def measure(
    prompt: Sequence[int], options: Options, checkpoint: Checkpoint, default: Decoder | None = None
) -> Extent:
    """Refuses a prompt that the model cannot read, or that leaves too little room."""
    config = checkpoint.config
    check_token_ids(prompt, config)
    for name in ("logit_bias", "stop_token_ids"):
        if ids := getattr(options, name):
            check_token_ids(list(ids), config, f"the token ids in {name}")
    decoder = choose_decoder(options, checkpoint, default)
    require(
        not options.suffix or config.attention == "full", "suffix needs a bidirectional model, such as LLaDA"
    )
    require(
        options.cache != "features" or config.attention == "full",
        "the features cache is for bidirectional models; this one's own cache is exact, so leave cache unset",
    )
    suffix = checkpoint.tokenizer.encode_reply(options.suffix) if options.suffix else []
    context = config.context - config.context % (routing_block(config) or 1)
    room = context - len(prompt) - len(suffix)
    require(
        room > 0,
        f"the prompt's {len(prompt) + len(suffix)} tokens leave no room for an answer in the model's "
        f"context of {context}; shorten the prompt",
    )
    max_tokens = options.max_tokens or min(DEFAULT_MAX_TOKENS[config.attention], room)
    require(
        max_tokens <= room,
        f"the prompt's {len(prompt) + len(suffix)} tokens plus max_tokens={max_tokens} exceed the model's "
        f"context of {context}; shorten the prompt or lower max_tokens",
    )
    one_block = decoder.whole_answer and config.attention == "full"
    block_size = options.block_size or (max_tokens if one_block else config.block_size)
    grid = config.block_grid(len(prompt), min(block_size, context))
    end = len(prompt) + max_tokens
    reach = max(grid.end(end - 1), end + decoder.overhang(grid.size))
    return Extent(max_tokens, end + len(suffix) if suffix else min(reach, context), grid, suffix, decoder)


def pool_slots_per_position(config: ModelConfig) -> int:
    """The features cache lies outside the pool, so a request that has one pays for it in pages.

    It holds each layer's output as well as its KV, and a GPU can spare only a third of the pool's size.
    """
    return 3 * (1 + -(-config.layers * config.hidden_size // config.kv_width))


def check_token_ids(ids: Sequence[int], config: ModelConfig, what: str = "token ids") -> None:
    require(len(ids), "the prompt is empty")
    integers = all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids)))
    require(
        integers and min(ids) >= 0 and max(ids) < config.vocab_size,
        f"{what} must be integers from 0 to {config.vocab_size - 1}",
    )
