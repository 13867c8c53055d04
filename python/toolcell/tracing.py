"""OpenTelemetry spans, and the `traceparent` that carries a trace in and out."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# Not baggage: a caller's own keys are not passed on to tool servers.
_W3C = TraceContextTextMapPropagator()
_tracer = trace.get_tracer("toolcell")
_NO_SPAN = contextlib.nullcontext(trace.INVALID_SPAN)


def span(name: str, kind: SpanKind = SpanKind.INTERNAL) -> AbstractContextManager[Span]:
    """Exceptions are not recorded, since their text can hold a tool's data."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _NO_SPAN
    return _tracer.start_as_current_span(
        name, kind=kind, record_exception=False, set_status_on_exception=False
    )


def describe(span: Span, attributes: Mapping[str, str | float | None], error: str | None) -> None:
    """`error` is a kind, never a message."""
    if span.is_recording():
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)


@contextlib.contextmanager
def continuing(headers: Mapping[str, str]) -> Iterator[None]:
    """Join the trace that these headers name."""
    token = context.attach(_W3C.extract(headers))
    try:
        yield
    finally:
        context.detach(token)


def trace_headers() -> dict[str, str]:
    """`traceparent` and `tracestate` for a call made now, if it is part of a trace."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


def export_if_configured() -> None:
    """Send spans to the standard OTLP endpoint, if one is set. Raises ValueError."""
    if not {"OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"} & set(os.environ):
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ValueError("an OTLP endpoint is set, so install Toolcell's `otel` extra") from None
    name = os.environ.get("OTEL_SERVICE_NAME", "toolcell")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
