import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli.flags import ModelFlags
from redraft.utils.files import claim_folder


def quantize(
    source: ModelFlags, output: Annotated[Path, Option(help="A new folder, to give as --model afterwards.")]
) -> None:
    """Save a model in calibrated int4, or as the flags say, so that it loads in seconds."""
    source = replace(source, quantize=source.quantize or "int4")
    calibrated = source.quantize == "int4" and source.calibrate is not False
    with claim_folder(output) as folder:
        from redraft.cli.progress import progress_bar
        from redraft.engine_setup import calibration_texts, describe, plan_runner, prepare_loading
        from redraft.runner.saving import check_saving, write_description, write_weights

        checkpoint, settings = describe(**source.given())
        planned, texts = plan_runner(checkpoint, settings), []
        check_saving(checkpoint, planned)
        runner_config, weights = prepare_loading(checkpoint, settings, planned)
        if calibrated:
            print("redraft: the model is writing text to calibrate on", file=sys.stderr)
            texts = calibration_texts(checkpoint, settings)
        with progress_bar() as bar:
            task = bar.add_task("matrices quantised")
            write_weights(
                folder, checkpoint, runner_config, weights, texts,
                lambda done, total: bar.update(task, completed=done, total=total),
            )  # fmt: skip
        write_description(folder, checkpoint, runner_config, calibrated)
    size = sum(path.stat().st_size for path in output.rglob("*"))
    print(f"Wrote {output}, {size / 1e6:,.0f} MB. Give it as --model.")
