"""What a run scores."""

import math
import statistics
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

Outcome = dict[str, Any]  # one item's, as it is stored
Z = 1.96  # for 95%
COUNTING = (
    "Tokens are those before the first end token: no prompt and no padding. Forwards are all model calls, "
    "those that read the prompt included, but not a drafter's. Intervals are Wilson's, at 95%."
)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    total, count = partial(total_of, outcomes), len(outcomes)
    timed = [outcome for outcome in outcomes if outcome["seconds"] is not None]
    latencies = sorted(outcome["latency"] for outcome in timed)
    return {
        "items": count,
        "accuracy": 100 * total("correct") / count,
        "interval": [100 * bound for bound in wilson(total("correct"), count)],
        "tokens_per_forward": total("tokens") / total("forwards"),
        "mean_tokens_per_forward": statistics.fmean(each["tokens"] / each["forwards"] for each in outcomes),
        "tokens_per_second": total_of(timed, "tokens") / total_of(timed, "seconds"),
        "mean_latency": statistics.fmean(latencies),
        "p95_latency": latencies[math.ceil(0.95 * len(timed)) - 1],
        "timed": len(timed),
        "forwards": total("forwards"),
        "draft_forwards": sum(outcome.get("draft_forwards", 0) for outcome in outcomes),
        "positions_fed": total("positions_fed"),
        "fallbacks": total("fallbacks"),
        "stagnation_rate": 100 * total("fallbacks") / total("forwards"),
        "rollbacks": total("rollbacks"),
        "unfinished": sum(outcome["finish_reason"] == "length" for outcome in outcomes),
    }


def total_of(outcomes: Sequence[Outcome], key: str) -> float:
    return sum(outcome[key] for outcome in outcomes)


def margin_of(values: Sequence[float]) -> float:
    """Of their mean, at 95%."""
    return Z * statistics.stdev(values) / len(values) ** 0.5


def loss_margin(losses: Sequence[float]) -> float:
    """Of a mean loss in points. Where few answers or none changed, the rule of three gives the wider one."""
    return max(margin_of(losses) if len(losses) > 1 else 100, min(100 * 3 / len(losses), 100))


def wilson(right: float, count: int) -> tuple[float, float]:
    centre, spread = right + Z**2 / 2, Z * math.sqrt(right * (count - right) / count + Z**2 / 4)
    return max((centre - spread) / (count + Z**2), 0), min((centre + spread) / (count + Z**2), 1)


def aup(curve: Iterable[tuple[float, float]], best_accuracy: float) -> float:
    """d3LLM's accuracy under parallelism, of (tokens per forward, accuracy in percent) points."""
    if not best_accuracy:
        return 0.0
    points = sorted(curve)
    slowest, first = points[0]
    weighted = [
        (speed, accuracy * min(1, math.exp(-3 * (1 - accuracy / best_accuracy))))
        for speed, accuracy in points
        if accuracy >= first - 5
    ]
    return slowest * first + sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in pairwise(weighted))
