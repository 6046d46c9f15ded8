import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from opentelemetry import metrics, trace
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import hwrt
from hwrt import bricks
from support import eventually, noise
from support.simulation import SimulatedDevice, on_virtual_clock, simulated

X = noise(1000)


@pytest.fixture
def spans(monkeypatch):
    """What an application with its own provider would export."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


@pytest.fixture
def receiver(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts[self.path] = self.headers, self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def test_spans_nest_under_the_callers_and_say_what_ran_where_and_why(spans):
    async with hwrt.Runtime() as rt:
        with trace.get_tracer_provider().get_tracer("app").start_as_current_span("request") as request:
            result = await rt.run(bricks.Silu(), X, device="simd")
            await (await rt.start(bricks.Relu(), X))
            with pytest.raises(hwrt.InvalidInputError):
                await rt.run(bricks.Embedding(), [9], noise(2, 2))
    silu, relu, failed, _ = spans.get_finished_spans()
    assert {each.parent.span_id for each in (silu, relu, failed)} == {request.context.span_id}
    assert request.start_time < silu.start_time < silu.end_time < relu.end_time
    assert (
        dict(silu.attributes).items()
        >= {
            "hwrt.operation": "Silu",
            "hwrt.size": 1000,
            "hwrt.device": "simd:0",
            "hwrt.reason": "simd:0: it was asked for",
            "hwrt.budget.us_per_token": result.budget.us_per_token,
            "hwrt.budget.met": result.budget_met,
        }.items()
    )
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "InvalidInputError")


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("run_us", "pause_s", "rate", "expected"),
    [(200, 0.001, 1e9, 1000), (20, 0.001, 1e9, 10), (20, 0, 1e9, 0), (1000, 0.009, 5, 50)],
    ids=["every slow run", "1% of the fast ones", "none on a hot path", "within the rate"],
)
@on_virtual_clock
async def test_which_runs_are_traced(spans, run_us, pause_s, rate, expected):
    async with simulated(SimulatedDevice("a:0", run_us), telemetry={"spans_per_second": rate}) as rt:
        for count in (400, 1000):
            spans.clear()
            for _ in range(count):
                await rt.run(bricks.Negative(), X)
                await anyio.sleep(pause_s)
        assert len(spans.get_finished_spans()) == pytest.approx(expected, abs=bool(expected))


async def test_metrics_reach_the_applications_provider_from_each_runtime(monkeypatch):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    for runs in (1, 2):
        async with hwrt.Runtime(hwrt.Config(device={"allow": "simd"})) as rt:
            tensor = await rt.put(X)
            await rt.run(bricks.Silu(), tensor, budget=hwrt.TokenBudget(1e-6))
            found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        values = {each.name: each.data.data_points[0].value for each in found}
        expected = {"queue.jobs": 0, "memory.used": 4000, "budget.misses": runs, "faults": 0, "runs": runs}
        assert {name: values[f"hwrt.{name}"] for name in expected} == expected


async def test_a_counter_keeps_the_runs_of_a_closed_runtime_even_if_they_were_never_collected(monkeypatch):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    async with hwrt.Runtime(hwrt.Config(device={"allow": "simd"})) as rt:
        for _ in range(3):
            await rt.run(bricks.Silu(), X)
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    values = {each.name: each.data.data_points[0].value for each in found}
    assert (values["hwrt.runs"], "hwrt.memory.used" in values) == (3, False)


@pytest.mark.parametrize(
    ("variables", "settings", "name"),
    [
        ({}, {}, "hwrt"),
        ({"OTEL_SERVICE_NAME": "ranker"}, {}, "ranker"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=ranker"}, {}, "ranker"),
        ({"OTEL_SERVICE_NAME": "ranker"}, {"service_name": "hwrt"}, "hwrt"),
    ],
)
async def test_the_service_name_is_the_configs_or_else_the_variables(
    receiver, monkeypatch, variables, settings, name
):
    for variable, value in (variables | {"OTEL_TRACES_EXPORTER": "none"}).items():
        monkeypatch.setenv(variable, value)
    async with hwrt.Runtime(hwrt.Config(telemetry={"endpoint": receiver.url} | settings)) as rt:
        await rt.run(bricks.Silu(), X)
    [sent] = ExportMetricsServiceRequest.FromString(receiver.posts["/v1/metrics"][1]).resource_metrics
    attributes = {each.key: each.value.string_value for each in sent.resource.attributes}
    assert (attributes["service.name"], list(receiver.posts)) == (name, ["/v1/metrics"])


@pytest.mark.slow
async def test_opentelemetrys_export_interval_goes_before_the_default(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "20")
    async with hwrt.Runtime(hwrt.Config(telemetry={"endpoint": receiver.url})):
        with anyio.fail_after(8):  # hwrt's own interval is longer.
            await eventually(lambda: "/v1/metrics" in receiver.posts)


async def test_with_an_endpoint_it_exports_otlp(receiver):
    settings = {"endpoint": receiver.url, "service_name": "shop", "headers": {"x-token": "secret"}}
    async with hwrt.Runtime(hwrt.Config(telemetry=settings)) as rt:
        await rt.run(bricks.Silu(), X)
    headers, body = receiver.posts["/v1/traces"]
    [sent] = ExportTraceServiceRequest.FromString(body).resource_spans
    assert (headers["x-token"], sent.scope_spans[0].spans[0].name) == ("secret", "hwrt Silu")
    assert "shop" in [each.value.string_value for each in sent.resource.attributes]
    [sent] = ExportMetricsServiceRequest.FromString(receiver.posts["/v1/metrics"][1]).resource_metrics
    assert {"hwrt.queue.jobs", "hwrt.memory.used"} <= {each.name for each in sent.scope_metrics[0].metrics}


async def test_with_no_endpoint_it_opens_no_connection(monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: attempts.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **options: attempts.append(address))
    async with hwrt.Runtime() as rt:
        await rt.run(bricks.Silu(), X)
    assert attempts == []
