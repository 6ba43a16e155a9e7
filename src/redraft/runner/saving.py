"""Quantises a checkpoint into a new one, a module at a time, so that the whole is never in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from redraft.checkpoint import draft_adapter
from redraft.checkpoint.adapter import CONFIG_FILE
from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.identity import weights_digest
from redraft.checkpoint.model_loader import ModelReader
from redraft.checkpoint.quantized_weights import open_weights
from redraft.checkpoint.weights import Weights
from redraft.checkpoint.writing import ShardWriter, copy_description, write_record
from redraft.errors import require
from redraft.kernels.quantization import Encoded
from redraft.models.layers import Projection
from redraft.quantization.error_feedback import encode_with_feedback
from redraft.quantization.formats.saved import Saved, saved_tensors
from redraft.quantization.int4 import Int4
from redraft.quantization.linear import QuantizedLinear, QuantizedOnLoad
from redraft.quantization.packed import Packed
from redraft.runner.calibration import Text, run_texts
from redraft.runner.runner_config import RunnerConfig
from redraft.utils.files import claim_folder, copy_file

Progress = Callable[[int, int], None]  # modules that are written, and how many there are


def check_saving(checkpoint: Checkpoint, runner_config: RunnerConfig) -> None:
    require(
        not checkpoint.stored_as.prequantized, f"{checkpoint.name} is quantised already; load it as it is"
    )
    require(
        isinstance(runner_config.method, QuantizedOnLoad), "only a quantised model is saved; set quantize"
    )


def save_loaded(folder: Path, checkpoint: Checkpoint, runner_config: RunnerConfig) -> None:
    """The weights that a runner with this config holds. Quantising them again gives the very same."""
    check_saving(checkpoint, runner_config)
    with claim_folder(folder) as draft:
        if runner_config.calibrated:
            for file in runner_config.calibrated.iterdir():
                copy_file(file, draft / file.name)
        else:
            write_weights(draft, checkpoint, runner_config, open_weights(checkpoint))
        write_description(draft, checkpoint, runner_config, runner_config.calibrated is not None)


def saved_format(checkpoint: Checkpoint, runner_config: RunnerConfig, calibrated: bool) -> Saved:
    return Saved(
        runner_config.method.name, runner_config.packs, calibrated, weights_digest(checkpoint.folder)
    )


def write_description(
    folder: Path, checkpoint: Checkpoint, runner_config: RunnerConfig, calibrated: bool
) -> None:
    """All of a quantised checkpoint but its weights."""
    saved = saved_format(checkpoint, runner_config, calibrated)
    copy_description(checkpoint.folder, folder, {"quantization_config": saved.settings})
    # The copy's folder no longer says which published model it is, so what followed from that is recorded.
    write_record(checkpoint, folder, {"decoder": checkpoint.decoder} if checkpoint.decoder else {})
    if adapter := runner_config.draft_adapter:
        for file in (adapter.folder / CONFIG_FILE, adapter.file):
            copy_file(file, folder / draft_adapter.FOLDER / file.name)


@torch.no_grad()
def write_weights(
    folder: Path,
    checkpoint: Checkpoint,
    runner_config: RunnerConfig,
    weights: Weights,
    texts: Sequence[Text] = (),
    progress: Progress = lambda done, total: None,
) -> None:
    """With `texts`, 4-bit modules are calibrated on them."""
    writer = _ModelWriter(folder, checkpoint, runner_config, weights, progress)
    if texts:
        run_texts(writer.reader.model, texts, writer.device)
    writer.finish()


class _ModelWriter:
    """Holds a model whose linear modules are read, quantised and written only when they are called.

    So each is calibrated on what the modules before it give once they are quantised, and is then let go.
    """

    def __init__(
        self,
        folder: Path,
        checkpoint: Checkpoint,
        runner_config: RunnerConfig,
        weights: Weights,
        progress: Progress,
    ) -> None:
        weights = runner_config.merged(weights)
        self.reader = reader = ModelReader(checkpoint.config, runner_config.names, weights)
        self.method, self.packs = runner_config.fitted_method(weights), runner_config.packs
        # Calibration needs float64, which Apple's GPUs lack.
        self.device = runner_config.device if runner_config.device.type == "cuda" else torch.device("cpu")
        self.dtype, self.files, self.progress = runner_config.dtype, ShardWriter(folder), progress
        self.unwritten: dict[str, Projection] = {}
        for path, module in reader.modules().items():
            if isinstance(module, Projection):
                self.unwritten[path] = module
                module.forward = partial(self._apply_once, path)
            else:
                self._write_plain(path, reader.filled(path, module, self.device, self.dtype).state_dict())
        reader.model.frequencies = reader.model.frequencies.to(self.device)
        self.total = len(self.unwritten)

    def finish(self) -> None:
        for path in list(self.unwritten):
            self._write(path)
        self.files.close()

    def _apply_once(self, path: str, x: Tensor, counts: Tensor | None = None) -> Tensor:
        module, encoded = self.unwritten[path], self._write(path, x, counts)
        applied = (
            Packed(encoded, module.bias) if self.packs else QuantizedLinear(module, encoded, torch.float32)
        )
        return applied(x, counts)

    def _write(self, path: str, x: Tensor | None = None, counts: Tensor | None = None) -> Encoded:
        module, method = self.unwritten.pop(path), self.method.at(path)
        assert isinstance(method, QuantizedOnLoad)
        state = self.reader.filled(path, module, self.device, self.dtype).state_dict()
        weight, module.weight = state.pop("weight"), None
        if x is not None and isinstance(method, Int4):
            encoded = encode_with_feedback(weight, x, counts)
        else:
            encoded = method.encode(weight, self.packs)
        for name, region, _ in self.reader.pieces[f"{path}.weight"]:
            self.files.add(
                saved_tensors(name, encoded.weight.select(region), self.reader.weights.shapes[name])
            )
        self._write_plain(path, state)
        self.progress(self.total - len(self.unwritten), self.total)
        return encoded

    def _write_plain(self, path: str, state: dict[str, Tensor]) -> None:
        for kind, tensor in state.items():
            self.files.add({name: tensor[region] for name, region, _ in self.reader.pieces[f"{path}.{kind}"]})
