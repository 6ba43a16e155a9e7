"""Keeps a model's calibrated int4 weights on disk, so that calibration is paid for once."""

import logging
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.hub import cache_folder
from redraft.checkpoint.identity import model_identity
from redraft.checkpoint.quantized_weights import QuantizedWeights
from redraft.checkpoint.weights import SafetensorsFiles, Weights
from redraft.errors import RedraftError
from redraft.runner.calibration import Text
from redraft.runner.runner_config import RunnerConfig
from redraft.runner.saving import saved_format, write_weights
from redraft.utils.files import new_folder
from redraft.utils.identity import DIGEST_PREFIX, digest

log = logging.getLogger(__name__)

CALIBRATION_VERSION = 1
# Such models lose the most to rounding, and take a few minutes at most. Smaller ones are toys.
CALIBRATED_SIZES = range(50_000_000, 500_000_000)


def calibrates_by_default(weights: Weights) -> bool:
    return sum(map(math.prod, weights.shapes.values())) in CALIBRATED_SIZES


def calibrated_weights(
    checkpoint: Checkpoint, runner_config: RunnerConfig, weights: Weights, texts: Callable[[], list[Text]]
) -> QuantizedWeights:
    adapter, saved = runner_config.adapter, saved_format(checkpoint, runner_config, calibrated=True)
    key = [CALIBRATION_VERSION, saved.settings, model_identity(checkpoint), runner_config.dtype]
    folder = cache_folder() / "int4" / digest([*key, adapter and adapter.digest]).removeprefix(DIGEST_PREFIX)

    def cached(folder: Path) -> QuantizedWeights:
        found = QuantizedWeights(SafetensorsFiles(folder), saved)
        found.has_adapter = True
        return found

    with suppress(RedraftError):  # it is absent or damaged
        return cached(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        with suppress(RedraftError):  # another process may have made it meanwhile
            return cached(folder)
        log.warning(
            "calibrating int4 for %s, which may take minutes; later runs find it in the cache, "
            "and calibrate=False (--no-calibrate) skips it",
            checkpoint.name,
        )
        shutil.rmtree(folder, ignore_errors=True)
        with new_folder(folder) as draft:
            write_weights(draft, checkpoint, runner_config, weights, texts())
    return cached(folder)
