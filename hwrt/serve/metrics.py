"""Prometheus metrics: those that requests add to, and those that are read off the server's status."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hwrt.observe.readings import DEVICE_METRICS, Reading

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

# A metric's name, the field of the status that it shows, and its help. A counter's name ends in _total.
_OF_SERVER = (
    ("requests_unfinished", "unfinished", "Requests that hold a slot, each once for each choice"),
    ("requests_limit", "limit", "The limit on those requests"),
)
_OF_QUOTA = (
    ("model_requests_unfinished", "unfinished", "Requests that hold one of the model's slots"),
    ("model_requests_limit", "limit", "The limit on those requests"),
)
_OF_MODEL = (
    ("steps_total", "steps", "Forward passes"),
    ("prompt_tokens_total", "prompt_tokens", "Tokens of prompts, or of an encoder's texts"),
    ("computed_tokens_total", "computed_tokens", "Rows of forward passes"),
)
_OF_GENERATION = (
    ("generations_running", "running", "Generations that share the forward passes"),
    ("generations_waiting", "waiting", "Generations that wait for their first pages"),
    ("generations_paused", "paused", "Generations that gave up their pages"),
    ("kv_cache_size_tokens", "cache_tokens", "The size of the KV cache"),
    ("kv_cache_used_tokens", "used_tokens", "Tokens in the pages that sequences hold"),
    ("kv_cache_kept_tokens", "kept_tokens", "Tokens in the pages that are kept for their prefix"),
    ("window_cache_size_tokens", "window_cache_tokens", "The size of the KV cache of layers with a window"),
    ("window_cache_used_tokens", "window_used_tokens", "Tokens in the window pages that sequences hold"),
    ("state_slots", "state_slots", "Sequences for which there is room for recurrent state"),
    ("state_slots_used", "used_state_slots", "Slots of recurrent state that sequences hold"),
    ("pauses_total", "pauses", "Times that a generation gave up its pages"),
    ("cached_tokens_total", "cached_tokens", "Tokens of prompts that were found in the KV cache"),
    ("generated_tokens_total", "generated_tokens", "Tokens of answers"),
)
_OF_EXPERT_CACHE = (
    ("expert_cache_size_bytes", "memory", "The memory of the expert cache"),
    ("expert_cache_slots", "slots", "Experts for which the cache has room, in all layers together"),
    ("expert_weights_bytes", "total_bytes", "What all of the model's experts would take"),
)
_OF_EXPERT_TRAFFIC = (
    ("expert_cache_hits_total", "hits", "Experts that a layer needed in a pass, and had"),
    ("expert_cache_misses_total", "misses", "Experts that a layer needed in a pass, and lacked"),
    ("expert_cache_hit_ratio", "hit_rate", "The share of hits since the model was loaded"),
    ("expert_cache_tokens_total", "tokens", "Rows of the forward passes that used the expert cache"),
    ("expert_cache_read_bytes_total", "bytes_read", "Bytes of experts read from disk, or copied to a GPU"),
    ("expert_cache_stalled_seconds_total", "stalled_s", "Time that the device waited for the slow tier"),
)


class Metrics:
    """The Prometheus metrics of one server."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, help: str, label: str) -> Histogram:
            return Histogram(f"hwrt_{name}_seconds", help, [label], buckets=_SECONDS, registry=registry)

        self._requests = Counter(
            "hwrt_requests", "Requests that ended", ["path", "status"], registry=registry
        )
        self._model_requests = Counter(
            "hwrt_model_requests",
            "Requests that ended, by the model that they named",
            ["model", "status"],
            registry=registry,
        )
        self._model_duration = histogram("model_request_duration", "From arrival to end, by model", "model")
        self._duration = histogram("request_duration", "From a request's arrival to its end", "path")
        self._first = histogram("time_to_first_token", "From a request to an answer's first token", "model")
        self._between = histogram("time_between_tokens", "From one token of an answer to the next", "model")

    def note_request(self, path: str, model: str | None, status: int | None, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        self._duration.labels(path).observe(seconds)
        if model is not None:
            self._model_requests.labels(model, status).inc()
            self._model_duration.labels(model).observe(seconds)

    def token_timer(self, model: str, began: float) -> Callable[[], None]:
        """Return a function to call at each token of one answer."""
        histogram, between = self._first.labels(model), self._between.labels(model)

        def note() -> None:
            nonlocal histogram, began
            now = time.perf_counter()
            histogram.observe(now - began)
            histogram, began = between, now

        return note

    def render(self, status: Mapping[str, Any], readings: Sequence[Reading]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Readings(status, readings))


@dataclass(frozen=True)
class _Readings(Collector):
    status: Mapping[str, Any]
    devices: Sequence[Reading]

    def collect(self) -> Iterator[Metric]:
        models = self.status["models"]
        generating = [each for each in models if each["kind"] == "generation"]
        caches = {each["name"]: cache for each in models if (cache := each["activity"]["experts"])}
        phases = [([name, phase], caches[name][phase]) for name in caches for phase in ("decode", "prefill")]
        for table, labels, rows in (
            (_OF_SERVER, [], [([], self.status["requests"])]),
            (_OF_QUOTA, ["model"], [([each["name"]], each["requests"]) for each in models]),
            (_OF_MODEL, ["model"], [([each["name"]], each["activity"]) for each in models]),
            (_OF_GENERATION, ["model"], [([each["name"]], each["activity"]) for each in generating]),
            (_OF_EXPERT_CACHE, ["model"], [([name], cache) for name, cache in caches.items()]),
            (_OF_EXPERT_TRAFFIC, ["model", "phase"], phases),
        ):
            for name, field, help in table:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"hwrt_{name}", help, labels=labels)
                for values, row in rows:
                    if row[field] is not None:
                        family.add_metric(values, row[field])
                yield family
        for metric in DEVICE_METRICS:
            kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
            family = kind(metric.prometheus_name, metric.description, labels=["device"])
            for reading in (each for each in self.devices if each.metric is metric):
                family.add_metric([reading.device_id], reading.value)
            yield family
        routes = CounterMetricFamily(
            "hwrt_expert_routes", "Tokens that were routed to an expert", labels=["model", "layer", "expert"]
        )
        for model in models:
            for layer in model["routes"]["layers"] if model["routes"] else ():
                for expert, count in enumerate(layer["counts"]):
                    routes.add_metric([model["name"], layer["name"], str(expert)], count)
        yield routes
