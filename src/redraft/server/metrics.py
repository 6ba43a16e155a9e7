import time
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from redraft.server.backend import Call, Load

TOTALS = {
    "prompt_tokens": "Prompt tokens of finished sequences",
    "cached_tokens": "Prompt tokens taken from the prefix cache",
    "forwards": "Forwards of finished sequences",
    "rollbacks": "Blocks reopened",
}
LOADS = {
    "running": "Sequences being decoded",
    "waiting": "Sequences waiting for room",
    "kv_tokens_used": "KV slots held by running sequences",
    "kv_tokens": "KV slots in the pool",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "redraft", "registry": self.registry}

        def histogram(name: str, meaning: str, least: float) -> Histogram:
            return Histogram(name, meaning, buckets=[least * 2**power for power in range(15)], **ours)

        self.calls = Counter("calls", "Completion calls that were accepted", **ours)
        self.errors = Counter("errors", "Error responses", ["status"], **ours)
        self._loads = {name: Gauge(name, meaning, **ours) for name, meaning in LOADS.items()}
        self._tokens = Counter("completion_tokens", "Tokens of finished sequences", **ours)
        self._totals = {name: Counter(name, meaning, **ours) for name, meaning in TOTALS.items()}
        self._seconds = histogram("call_seconds", "From arrival to the end of the answer", 0.01)
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token", 0.0025
        )
        self._between_tokens = histogram("inter_token_seconds", "The wait for each later token", 0.00025)

    def record(self, call: Call, arrival: float) -> None:
        if call.finished:
            self._seconds.observe(time.monotonic() - arrival)
        self._tokens.inc(call.completion_tokens)
        for update in call.finished.values():
            for name, counter in self._totals.items():
                counter.inc(getattr(update.result, name))
            if update.arrivals:
                self._first_token.observe(update.arrivals[0][0] - arrival)
            # Tokens that become final in one step share the wait for it.
            for (before, _), (now, count) in pairwise(update.arrivals):
                for _ in range(count):
                    self._between_tokens.observe((now - before) / count)

    def scrape(self, load: Load) -> bytes:
        for name, gauge in self._loads.items():
            gauge.set(getattr(load, name))
        return generate_latest(self.registry)
