"""The figures that /metrics gives to Prometheus, and the log line of a request."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolver import public_name
from fireside.templates.events import Done

# Each metric's kind, name and description, and its field of `EngineStats`.
ENGINE_METRICS: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str]] = [
    (GaugeMetricFamily, "requests_queued", "Requests that wait", "queued"),
    (GaugeMetricFamily, "requests_running", "Requests in the batch", "running"),
    (GaugeMetricFamily, "kv_used_tokens", "Cells of the KV pool in use", "kv_used"),
    (GaugeMetricFamily, "kv_held_tokens", "Cells that running requests hold", "kv_held"),
    (GaugeMetricFamily, "kv_size_tokens", "Cells in the KV pool", "kv_size"),
    (CounterMetricFamily, "draft_tokens", "Tokens drafted", "drafted"),
    (CounterMetricFamily, "draft_accepted_tokens", "Drafted tokens kept", "accepted"),
]


@dataclass
class RequestStats:
    """The statistics of one request. They never include the text of a prompt or a reply."""

    started_at: float = field(default_factory=time.perf_counter)
    model: str = ""
    first_token_at: float | None = None
    replies: list[Done] = field(default_factory=list)

    def summary(self) -> str:
        parts = [self.model] if self.model else []
        if self.replies:
            usage = self.replies[0].usage
            completion = sum(done.usage.completion_tokens for done in self.replies)
            speed = sum(done.usage.completion_speed for done in self.replies)
            parts += [
                f"read {usage.prompt_tokens:,} ({usage.cached_tokens:,} cached) "
                f"at {usage.prompt_speed:,.0f} tok/s",
                f"wrote {completion:,} at {speed:,.1f} tok/s",
                self.replies[0].finish,
            ]
        return ", ".join([*parts, f"{time.perf_counter() - self.started_at:.2f} s"])


REQUEST_STATS = web.RequestKey("stats", RequestStats)


class Metrics(Collector):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.collectors = CollectorRegistry()
        self.collectors.register(self)
        self._requests = Counter(
            "fireside_requests", "Requests answered", ["route", "status"], registry=self.collectors
        )
        self._prompt = self._counter("prompt_tokens", "Tokens in prompts")
        self._cached = self._counter("cached_tokens", "Prompt tokens found in a cache")
        self._completion = self._counter("completion_tokens", "Tokens generated")
        self._time_to_first_token = self._histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token",
            [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300],
        )
        self._speed = self._histogram(
            "tokens_per_second", "Each reply's speed", [1, 2, 5, 10, 20, 50, 100, 200, 500]
        )

    def observe(self, route: str, status: int, stats: RequestStats) -> None:
        self._requests.labels(route, status).inc()
        model = public_name(stats.model)
        if stats.first_token_at is not None:
            self._time_to_first_token.labels(model).observe(stats.first_token_at - stats.started_at)
        for done in stats.replies:
            self._prompt.labels(model).inc(done.usage.prompt_tokens)
            self._cached.labels(model).inc(done.usage.cached_tokens)
            self._completion.labels(model).inc(done.usage.completion_tokens)
            if done.usage.completion_speed:
                self._speed.labels(model).observe(done.usage.completion_speed)

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges and counters that the engines report."""
        models = self._registry.status()
        for kind, name, description, stat in ENGINE_METRICS:
            # Two files may be known by one name, and Prometheus refuses a repeated sample.
            totals: dict[str, int] = defaultdict(int)
            for model in models:
                totals[public_name(model.name)] += getattr(model.activity, stat)
            metric = kind(f"fireside_{name}", description, labels=["model"])
            for label, total in totals.items():
                metric.add_metric([label], total)
            yield metric

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(f"fireside_{name}", description, ["model"], registry=self.collectors)

    def _histogram(self, name: str, description: str, buckets: list[float]) -> Histogram:
        return Histogram(
            f"fireside_{name}", description, ["model"], buckets=buckets, registry=self.collectors
        )
