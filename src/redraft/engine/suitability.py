"""Which decoders run on which models, and why the others cannot."""

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.decoding import Decoder, Speculative, parse_decoder
from redraft.decoding.traits import ModelTraits
from redraft.engine.options import Options
from redraft.errors import RedraftError, require
from redraft.models.config import ModelConfig


def traits_of(config: ModelConfig) -> ModelTraits:
    return ModelTraits(*(getattr(config, name) for name in ModelTraits._fields))


def routing_block(config: ModelConfig) -> int | None:
    """How many positions choose their experts together, if the router works so."""
    return config.moe.routing_block if config.moe else None


def choose_decoder(options: Options, checkpoint: Checkpoint, default: Decoder | None = None) -> Decoder:
    """The request's decoder, in the form that it takes on this model."""
    config = checkpoint.config
    decoder = parse_decoder(options.decoder or default or checkpoint.default_decoder)
    block_size = options.block_size or config.block_size
    if reason := why_unsuited(type(decoder), checkpoint, block_size):
        raise RedraftError(reason)
    require(
        block_size == 1 or not config.autoregressive,
        f"{checkpoint.name} is autoregressive, so leave block_size unset",
    )
    if routed := routing_block(config):
        require(
            block_size % routed == 0 and config.grid == "absolute" and config.attention == "block_causal",
            f"{checkpoint.name} chooses experts for each aligned run of {routed} positions, so it needs "
            f"block_causal attention, the absolute grid and a block_size that {routed} divides; unset them",
        )
    return decoder.for_model(traits_of(config))


def why_unsuited(decoder: type[Decoder], checkpoint: Checkpoint, block_size: int) -> str | None:
    config, model, name = checkpoint.config, checkpoint.name, decoder.name
    blockwise, unset = config.attention == "block_causal", "leave decoder unset"
    if config.uniform_noise and not decoder.uniform_noise:
        need = "a model that decodes left to right" if is_sequential(decoder) else "masks"
        return f"{model} denoises whole blocks of random tokens, and {name} needs {need}; use entropy_bound"
    if decoder.uniform_noise and not config.uniform_noise:
        return (
            f"{name} denoises random tokens, as DiffusionGemma does, and {model} was not trained to; {unset}"
        )
    if decoder.uses_edit_tokens and not config.edit_tokens:
        return f"{name} needs LLaDA2.2's delete and split tokens, which {model} lacks; {unset}"
    if decoder.revises and config.autoregressive:
        return (
            f"{model} is autoregressive, and {name} needs a diffusion model: name one, "
            f'such as the embedded one (--model tiny, or LLM("tiny")), or {unset}'
        )
    if decoder.causal and not (config.causal_context or (config.shift and blockwise and block_size == 1)):
        return f"{name} is for autoregressive models, and {model} decodes blocks; {unset}"
    if issubclass(decoder, Speculative) and not blockwise:
        return f"{name} checks drafts from left to right, and {model} attends in both directions; {unset}"
    if issubclass(decoder, Speculative) and routing_block(config):
        return f"{name} checks drafts with blocks of one, and {model} routes whole blocks to experts; {unset}"
    return None


def is_sequential(decoder: type[Decoder]) -> bool:
    return decoder.causal or issubclass(decoder, Speculative)
