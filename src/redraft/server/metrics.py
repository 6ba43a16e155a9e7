from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from redraft.engine.request import Result
from redraft.engine.scheduler import Scheduler

TOTALS = {
    "prompt_tokens": "Prompt tokens of finished sequences",
    "cached_tokens": "Prompt tokens taken from the prefix cache",
    "forwards": "Forwards of finished sequences",
    "rollbacks": "Blocks reopened",
}


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "redraft", "registry": self.registry}
        self.calls = Counter("calls", "Completion calls that were accepted", **ours)
        self.errors = Counter("errors", "Error responses", ["status"], **ours)
        for name, meaning, read in [
            ("running", "Sequences being decoded", lambda: len(scheduler.running)),
            ("waiting", "Sequences waiting for room", lambda: len(scheduler.waiting)),
            (
                "kv_tokens_used",
                "KV slots held by running sequences",
                lambda: scheduler.kv_tokens - scheduler.free_tokens,
            ),
            ("kv_tokens", "KV slots in the pool", lambda: scheduler.kv_tokens),
        ]:
            Gauge(name, meaning, **ours).set_function(read)
        self._tokens = Counter("completion_tokens", "Tokens of finished sequences", **ours)
        self._totals = {name: Counter(name, meaning, **ours) for name, meaning in TOTALS.items()}
        buckets = [0.01 * 2**power for power in range(15)]
        self._seconds = Histogram(
            "call_seconds", "From arrival to the end of the answer", buckets=buckets, **ours
        )

    def record(self, results: Iterable[Result], seconds: float) -> None:
        self._seconds.observe(seconds)
        for result in results:
            self._tokens.inc(len(result.token_ids))
            for name, counter in self._totals.items():
                counter.inc(getattr(result, name))
