"""What a fine-tuning run makes of the checkpoint that it starts from."""

import logging
from dataclasses import replace

from redraft.checkpoint.checkpoint import Checkpoint, with_traits
from redraft.checkpoint.weights import StoredWeights
from redraft.errors import require
from redraft.training.recipe import Recipe

log = logging.getLogger(__name__)


def with_target_traits(source: Checkpoint, recipe: Recipe) -> Checkpoint:
    """The source, under the attention and block size that it is to be trained into."""
    require(
        source.config.mask_id is not None,
        f"{source.name} is autoregressive; run redraft convert first, or use --objective drafter",
    )
    block_size = recipe.block_size or source.record.get("training_block_size")
    config = with_traits(source.config, {"block_size": block_size, "attention": recipe.attention})
    require(config.attention != "full" or recipe.windows == (1,), "windows needs a block-causal model")
    return replace(source, config=config)


def with_fitting_objective(recipe: Recipe, source: Checkpoint, target: Checkpoint) -> Recipe:
    """OPUT and dParallel learn from the model's own predictions for masks, so it must make good ones.

    A model that has never seen a mask does not, and nor does one under an attention that is new to it.
    """
    before, after = source.config, target.config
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
