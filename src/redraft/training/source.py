"""What a fine-tuning run makes of the checkpoint that it starts from."""

import logging
from dataclasses import replace

from redraft.checkpoint.checkpoint import Checkpoint, with_traits
from redraft.checkpoint.weights import StoredWeights
from redraft.decoding import Decoder, parse_decoder
from redraft.engine.suitability import routing_block, why_unsuited
from redraft.errors import RedraftError, require
from redraft.models.config import ModelConfig
from redraft.training.recipe import Recipe
from redraft.utils.files import read_json

log = logging.getLogger(__name__)

LEARNT_DECODERS = {"oput": "spd:threshold=0.5", "uniform": "spd:threshold=0.5", "dparallel": "entropy"}


def require_unquantized(source: Checkpoint) -> None:
    require(
        not source.stored_as.prequantized,
        f"{source.name} is quantised, which training cannot start from; use its unquantised checkpoint",
    )


def with_target_traits(source: Checkpoint, recipe: Recipe) -> Checkpoint:
    """The source, under the attention and block size that it is to be trained into."""
    require(
        not source.config.autoregressive,
        f"{source.name} is autoregressive; run redraft convert first, or use --objective drafter",
    )
    require_unquantized(source)
    block_size = recipe.block_size or source.record.get("training_block_size")
    config = with_traits(source.config, {"block_size": block_size, "attention": recipe.attention})
    _check_blocks(source.name, config, recipe)
    return replace(source, config=config)


def _check_blocks(name: str, config: ModelConfig, recipe: Recipe) -> None:
    require(config.attention != "full" or recipe.windows == (1,), "windows needs a block-causal model")
    if routed := routing_block(config):
        sizes = [config.block_size, *(size for stage in recipe.curriculum for size in stage.block_sizes)]
        require(
            config.attention == "block_causal" and not any(size % routed for size in sizes),
            f"{name} chooses experts for each aligned run of {routed} positions, which no block may split; "
            f"leave attention unset, and use block sizes that {routed} divides",
        )


def with_family_settings(recipe: Recipe, source: Checkpoint) -> Recipe:
    """Refuses the settings that mean nothing to this model, and takes the defaults that it states."""
    name, config = source.name, source.config
    if config.uniform_noise:
        recipe = recipe if "objective" in recipe.given else recipe.with_objective("denoise")
        require(
            recipe.objective == "denoise",
            f"{recipe.objective} needs a mask token, and {name} has none: its noise is random tokens. "
            "Use the objective denoise, which is its default",
        )
    else:
        require(
            recipe.objective != "denoise" and "self_conditioning" not in recipe.given,
            f"denoise and self_conditioning are for DiffusionGemma, whose noise is random tokens, but {name} "
            "fills masks; use oput or masked",
        )
    if "ar_loss_weight" in recipe.given:
        require(config.causal_context, f"{name} has no causal rows to train, so leave ar_loss_weight unset")
        return recipe
    stated = read_json(source.folder / "config.json").get("ar_loss_weight") if config.causal_context else None
    return recipe if stated is None else replace(recipe, ar_loss_weight=stated)


def with_fitting_objective(recipe: Recipe, source: Checkpoint, target: Checkpoint) -> Recipe:
    """OPUT and dParallel learn from the model's own predictions for masks, so it must make good ones.

    A model that has never seen a mask does not, and nor does one under an attention that is new to it.
    """
    before, after = source.config, target.config
    if after.uniform_noise:
        return recipe
    larger_blocks = after.attention == "block_causal" and after.block_size > before.block_size
    if (
        after.attention == before.attention
        and not larger_blocks
        and "training_block_size" not in source.record
    ):
        return recipe
    cause = f"{source.name} has not learnt to fill masks under this attention and block size"
    if "objective" not in recipe.given:
        log.warning("%s, so the objective is masked", cause)
        return recipe.with_objective("masked")
    if recipe.objective in ("oput", "dparallel"):
        log.warning("%s, so %s may ruin it; train it with masked first", cause, recipe.objective)
    return recipe


def decoder_for_result(recipe: Recipe, target: Checkpoint) -> Decoder:
    usual = target.default_decoder if recipe.objective == "denoise" else target.family.safe_decoder
    learnt = "redraft" if max(recipe.windows) > 1 else LEARNT_DECODERS.get(recipe.objective, usual)
    decoder = parse_decoder(recipe.decoder or learnt)
    if reason := why_unsuited(type(decoder), target, target.config.block_size):
        raise RedraftError(reason)
    return decoder


def settle_tied_head(source: Checkpoint, weights: StoredWeights, keep_apart: bool) -> Checkpoint:
    """Some tied checkpoints store their head too. A mere copy is hidden, and so stays tied in training.

    A head with values of its own is trained apart, and the result is then declared untied.
    """
    head, embedding = (f"{source.family.names[part][0]}.weight" for part in ("head", "embedding"))
    if not source.config.tied or head not in weights.shapes:
        return source
    if keep_apart or not weights.same(head, embedding):
        return replace(source, config=replace(source.config, tied=False))
    weights.hide(head)
    return source
