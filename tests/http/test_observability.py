"""Metrics, spans and log lines, through the real service."""

import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families
from structlog.contextvars import merge_contextvars
from structlog.testing import capture_logs

from tests.bridge.model_double import ModelDouble, Reply, script
from tests.http.serving import SECRET, client, serving, token
from tests.waiting import until
from toolcell import tracing

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "baggage": "user=private"}


async def test_metrics_count_runs_under_bounded_labels(cell):
    async with serving(cell, secret=SECRET) as url, client(url, token()) as agent:
        for code in ("add(1, 2)", "call_tool('made' + '-up.tool')", "print('x' * 99999)"):
            assert (await agent.post("/execute", json={"code": code})).status == 200
        assert (await agent.get("/made-up")).status == 404
        assert (await agent.get("/metrics")).status == 403
        async with client(url, token(scopes=["audit"])) as auditor:
            text = await (await auditor.get("/metrics")).text()
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]

    def total(name, **labels):
        named = (one for one in samples if one.name == f"toolcell_{name}")
        return sum(one.value for one in named if labels.items() <= one.labels.items())

    assert all(one.name.startswith("toolcell_") for one in samples)
    assert "made-up" not in text
    assert (total("runs_total"), total("runs_total", limit="output")) == (3, 1)
    assert total("tool_calls_total", server="shop", status="ok") == 1
    assert total("tool_calls_total", status="denied") == 1
    assert total("http_request_seconds_count", route="/execute", status="200") == 3
    assert total("memory_bytes") > 0


async def test_a_traceparent_reaches_the_tool_with_no_sdk_set_up(cell):
    async with serving(cell) as url, client(url) as http:
        answer = await http.post("/execute", json={"code": "whoami()"}, headers=PARENT)
        seen = (await answer.json())["result"]
    assert seen["meta"]["traceparent"] == seen["headers"]["traceparent"] == PARENT["traceparent"]
    assert "private" not in json.dumps(seen)


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # The global provider can be set only once in a process.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("toolcell"))
    return exporter.get_finished_spans


async def test_one_trace_spans_request_model_run_and_tool(cell, spans):
    async with (
        ModelDouble() as model,
        serving(cell, model_url=model.url) as url,
        client(url) as http,
    ):
        model.plan(Reply(calls=[script("whoami()['meta']['traceparent']")]), Reply("Done."))
        chat = {"model": "double", "messages": [{"role": "user", "content": "Who am I?"}]}
        assert (await http.post("/v1/chat/completions", json=chat, headers=PARENT)).status == 200
    await until(lambda: any(span.name.startswith("POST") for span in spans()))

    ours = [span for span in spans() if f"{span.context.trace_id:032x}" == TRACE]
    names = {span.context.span_id: span.name for span in ours}
    request = "POST /v1/chat/completions"
    assert [(span.name, names.get(span.parent.span_id)) for span in ours] == [
        ("chat", request),
        ("tools/call shop.whoami", "run"),
        ("run", request),
        ("chat", request),
        (request, None),
    ]
    sent = [f"00-{TRACE}-{span.context.span_id:016x}-01" for span in ours]
    assert model.headers[0]["traceparent"] == sent[0]
    assert sent[1] in model.requests[1]["messages"][-1]["content"]


async def test_a_run_logs_one_event_with_its_id(cell, info_logs):
    with capture_logs([merge_contextvars]) as events:
        result = await cell.execute("add(1, 2)")
        await until(lambda: events)
    assert [(e["event"], e["run"], e["tool_calls"]) for e in events] == [("run", result.id, 1)]
