"""Sorts runs into curves, and names each by what sets it apart from the others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from redraft.decoding import Speculative, parse_decoder
from redraft.errors import RedraftError
from redraft.evaluation.metrics import aup
from redraft.evaluation.results import Results
from redraft.evaluation.runs import Run
from redraft.utils.identity import DIGEST_PREFIX, as_stored


class Curve(NamedTuple):
    """One `--decoder` of one evaluation. Runs from different evaluations never share a curve."""

    setup: str  # the model, and the settings in which the evaluations differ
    spec: str  # as it was asked for
    runs: list[Run]
    area: float

    @property
    def name(self) -> str:
        return f"{self.setup}, {self.spec if len(self.runs) > 1 else short_spec(self.runs[0]['decoder'])}"

    def swept(self, run: Run) -> str:
        """What tells a run from the curve's others, such as threshold=0.9."""
        name, _, settings = run["decoder"].partition(":")
        shared = set.intersection(*(set(each["decoder"].partition(":")[2].split(",")) for each in self.runs))
        return ",".join(each for each in settings.split(",") if each not in shared) or name


def curves(results: Results) -> list[Curve]:
    runs, grouped = results["runs"], defaultdict(list)
    for run, setup in zip(runs, _setups(runs), strict=True):
        grouped[setup, run["curve"]].append(run)
    best = max(run["metrics"]["accuracy"] for run in runs)
    return [Curve(setup, spec, own, aup(map(point, own), best)) for (setup, spec), own in grouped.items()]


def point(run: Run) -> tuple[float, float]:
    return run["metrics"]["tokens_per_forward"], run["metrics"]["accuracy"]


def short_spec(spec: str) -> str:
    """Without the settings that are at their defaults, bar the first."""
    try:
        decoder = parse_decoder(spec)
    except RedraftError:  # stored results outlive the package that their decoder came from
        return spec
    changed = {field.name for field in fields(decoder) if getattr(decoder, field.name) != field.default}
    first, *rest = str(decoder).partition(":")[2].split(",")
    kept = [text for text in (first, *rest) if text.partition("=")[0] in changed]
    if first not in kept and not isinstance(decoder, Speculative):  # whose first applies only to some models
        kept.insert(0, first)
    return f"{decoder.name}:{','.join(kept)}".removesuffix(":")


def _setups(runs: Sequence[Run]) -> list[str]:
    """A name for each run, which only the runs of one evaluation share."""
    settings = [_settings(run) for run in runs]
    varying = [
        key
        for key in dict.fromkeys(key for each in settings for key in each)
        if len({str(each[key]) for each in settings if key in each}) > 1
    ]
    engine_keys = {key for run in runs for key in run.get("engine", {})} - {"max_batch"}
    names = []
    for run, own in zip(runs, settings, strict=True):
        # Quantisation and engine settings are stored only where they are not the default.
        shown = [key for key in own if key in varying or key in engine_keys or key in ("quantize", "adapter")]
        details = " ".join(f"{key}={own[key]}" for key in shown if own[key] not in (None, []))
        names.append(f"{_model(run, runs)} {details}".strip())
    evaluations = Counter(
        name for name, _ in {(name, run.get("file")) for name, run in zip(names, runs, strict=True)}
    )
    return [
        f"{name} ({_file(run, runs)})" if evaluations[name] > 1 else name
        for name, run in zip(names, runs, strict=True)
    ]


def _settings(run: Run) -> dict[str, Any]:
    machine = {key: run[key] for key in ("dtype", "quantize", "max_batch", "hardware")}
    drafter = {"drafter": (run.get("drafter") or "none").removeprefix(DIGEST_PREFIX)[:7]}
    adapter = {"adapter": (run.get("adapter") or "").removeprefix(DIGEST_PREFIX)[:7] or None}
    return as_stored(run["options"] | run.get("engine", {}) | run["settings"] | machine | drafter | adapter)


def _model(run: Run, runs: Sequence[Run]) -> str:
    """Its name, unless other weights have the same one."""
    others = [
        each for each in runs if each["model"] == run["model"] and each.get("weights") != run.get("weights")
    ]
    if "weights" not in run or not any("weights" in each for each in others):
        return run["model"]
    if all(each.get("location") != run["location"] for each in others):
        return run["location"]
    return f"{run['model']}@{run['weights'].removeprefix(DIGEST_PREFIX)[:7]}"


def _file(run: Run, runs: Sequence[Run]) -> str:
    if "file" not in run:
        return "this run"
    namesakes = {each["file"] for each in runs if "file" in each and each["file"].name == run["file"].name}
    return run["file"].name if len(namesakes) == 1 else str(run["file"])
