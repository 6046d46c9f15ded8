"""What `hwrt top` shows of devices, expert caches and servers. Any terminal or pipe can take it."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table

from hwrt.cli.output import plain, shaded, size_text, table
from hwrt.cli.remote import (
    ActivityStatus,
    ExpertStatus,
    ModelStatus,
    RouteStatus,
    ServerStatus,
    TrafficStatus,
)
from hwrt.observe.readings import DeviceReading


def device_table(devices: Sequence[DeviceReading]) -> Table:
    rows = [
        (
            each.id,
            each.state,
            str(each.jobs),
            *map(size_text, (each.memory_used, each.memory_limit, each.memory_pooled)),
            "-" if each.utilization is None else f"{each.utilization:.0%}",
            str(each.budget_misses),
            str(each.faults),
        )
        for each in devices
    ]
    headings = ("device", "state", "jobs", "memory", "limit", "pooled", "busy", "misses", "faults")
    return table(headings, rows, 7, ["" if each.state == "healthy" else "red" for each in devices])


def expert_view(now: ExpertStatus, before: ExpertStatus, seconds: float) -> Group:
    """Render an expert cache's totals, and what both phases have added in the `seconds` since `before`."""
    rows = [_traffic_row("decode", now.decode), _traffic_row("prefill", now.prefill)]
    if seconds > 0:
        added = {
            name: sum(getattr(each, name) for each in (now.decode, now.prefill))
            - sum(getattr(each, name) for each in (before.decode, before.prefill))
            for name in TrafficStatus.model_fields
        }
        rows.append(_traffic_row(f"last {seconds:.1f} s", TrafficStatus(**added)))
    held = f"{size_text(now.memory)} of {size_text(now.total_bytes)}"
    return Group(
        plain(f"\nExpert cache: {held}, policy {now.policy}. The rest is on {now.slow_tier}.", "dim"),
        table(("passes", "tokens", "hit rate", "read", "read a token", "stalled"), rows, 5),
    )


def _traffic_row(title: str, traffic: TrafficStatus) -> tuple[str, ...]:
    needed = traffic.hits + traffic.misses
    return (
        title,
        f"{traffic.tokens:,}",
        f"{traffic.hits / needed:.1%}" if needed else "-",
        size_text(traffic.bytes_read),
        size_text(traffic.bytes_read // traffic.tokens if traffic.tokens else None),
        f"{traffic.stalled_s:,.2f} s",
    )


def server_view(url: str, now: ServerStatus, before: ServerStatus) -> Group:
    """Render a server's status. Rates are over the time since `before`."""
    earlier, seconds = {model.name: model for model in before.models}, now.uptime - before.uptime
    requests = now.requests
    parts: list[RenderableType] = [
        plain(f"{url}: {requests.unfinished:,} of at most {requests.limit:,} requests\n", "bold"),
        device_table(now.devices),
    ]
    for device in now.devices:
        troubles = [device.reason, *(f"{brick} is quarantined" for brick in device.quarantined)]
        parts += [plain(f"{device.id}: {trouble}", "red") for trouble in troubles if trouble]
    for model in now.models:
        parts += _model_view(model, earlier.get(model.name, model), seconds)
    return Group(*parts)


def _model_view(model: ModelStatus, before: ModelStatus, seconds: float) -> Iterator[RenderableType]:
    load = f", {model.requests.unfinished:,} of {model.requests.limit:,} requests" if model.requests else ""
    where = f"{model.weights or 'weights'} on {', '.join(model.devices)}"
    yield plain(f"\n{model.name}: {model.kind}, {where}{load}", "bold")
    if activity := model.activity:
        earlier = before.activity or activity
        yield _activity_table(activity, earlier, seconds)
        if activity.experts:
            yield expert_view(activity.experts, earlier.experts or activity.experts, seconds)
    if model.routes:
        yield from _route_view(model.routes)


def _activity_table(now: ActivityStatus, before: ActivityStatus, seconds: float) -> Table:
    def rate(count: int) -> str:
        return f"{count / seconds:,.1f}" if seconds > 0 else "-"

    figures = {
        "running": f"{now.running:,}",
        "waiting": f"{now.waiting:,}",
    }
    if now.cache_tokens:
        figures |= {
            "paused": f"{now.paused:,}",
            "tokens/s": rate(now.generated_tokens - before.generated_tokens),
            "rows/s": rate(now.computed_tokens - before.computed_tokens),
            "KV used": f"{now.used_tokens / now.cache_tokens:.0%}",
            "KV kept": f"{now.kept_tokens / now.cache_tokens:.0%}",
            "prefix hits": f"{now.cached_tokens / max(now.prompt_tokens, 1):.0%}",
        }
    else:  # An encoder.
        figures["tokens/s"] = rate(now.computed_tokens - before.computed_tokens)
    return table(list(figures), [list(figures.values())], len(figures))


def _route_view(routes: RouteStatus) -> Iterator[RenderableType]:
    if not routes.tokens:
        yield plain("\nNo token has been routed yet.", "dim")
        return
    yield plain(
        f"\nRoutes of the last {routes.recent_tokens:,} tokens, of {routes.tokens:,}: {routes.decision}. "
        "'peak' is the busiest expert's load over the mean.",
        "dim",
    )
    most = max(max(layer.recent_counts) for layer in routes.layers)
    rows = [
        (
            layer.name,
            f"|{shaded(layer.recent_counts, most)}|",
            f"{np.count_nonzero(layer.recent_counts)}/{len(layer.counts)}",
            _peak(layer.recent_counts),
            _peak(layer.counts),
        )
        for layer in routes.layers
    ]
    yield table(("layer", "experts", "used", "peak", "peak of all"), rows, 3)


def _peak(counts: Sequence[int]) -> str:
    return f"{max(counts) * len(counts) / max(sum(counts), 1):.2f}×"
