"""Turns the tracing tools' exports into spans. It knows how each is laid out, and nothing of messages."""

import re
from collections.abc import Callable
from typing import Any

from tooltune.data_prep.readers.spans.span import KINDS, Event, Kind, Span, dotted, kind_of, opened, opened_object
from tooltune.messages.keys import first_of
from tooltune.trace import Json

_TRACE_IDS = ("traceId", "trace_id", "traceID", "context.trace_id", "root_span_id")
_SPAN_IDS = ("spanId", "span_id", "spanID", "context.span_id", "id")
_PARENT_IDS = (
    *("parentSpanId", "parent_span_id", "parent_id", "parentId"),
    *("parentObservationId", "parent_observation_id", "parent_run_id"),
)
_STARTS = ("startTime", "start_time", "startTimeUnixNano", "start_time_unix_nano")
_KIND_KEYS = ("run_type", "span_kind", "span_type", "spanType", "type")
_KIND_ATTRIBUTES = ("openinference.span.kind", "mlflow.spanType", "langfuse.observation.type", "gen_ai.operation.name")
_MESSAGE_ATTRIBUTES = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages", "ai.prompt.messages")
# Only Langfuse's traces have these. Such a row shows the question and the last answer of a whole run.
_OF_A_TRACE = {"htmlPath", "html_path", "bookmarked"}
_LITELLM_MODEL_CALL = re.compile(r"completion|responses|messages|generate_content")


def spans_in(row: Json) -> list[Json]:
    """The spans of an export: a row that holds a whole trace, or a batch."""
    if (resources := first_of(row, "resourceSpans", "resource_spans", "batches")) is not None:
        scopes = [scope for each in resources for scope in first_of(each, "scopeSpans", "scope_spans") or ()]
        return [{"attributes": [], "spanId": "", **span} for scope in scopes for span in scope.get("spans", ())]
    if resources := row.get("resourceLogs"):
        scopes = [scope for each in resources for scope in each.get("scopeLogs", ())]
        return _spans_of_logs([record for scope in scopes for record in scope.get("logRecords", ())])
    if isinstance(row.get("data"), list):  # A page of an API's answer.
        return [span for each in row["data"] for span in (spans_in(each) if is_export(each) else [each])]
    inner = opened_object(row.get("trace")) or row
    spans = opened(first_of(row, "observations", "spans") or inner.get("observations")) or inner["data"]["spans"]
    info = opened_object(inner.get("info"))
    trace = first_of(row, *_TRACE_IDS) or first_of(info, "trace_id", "request_id") or inner.get("id") or "-"
    return [span if first_of(span, *_TRACE_IDS) else {"trace_id": trace, **span} for span in map(opened, spans)]


def is_export(row: Json) -> bool:
    if row.keys() & {"resourceSpans", "resource_spans", "resourceLogs"}:
        return True
    if isinstance(page := row.get("data"), list) and page and isinstance(page[0], dict):
        return is_export(page[0]) or tool_of(page[0]) is not None
    if "messages" in row or not row.keys() & {"observations", "spans", "batches", "trace", "info"}:
        return False
    inner = opened_object(row.get("trace")) or row
    listed = first_of(row, "observations", "spans", "batches") or inner.get("observations")
    listed = opened(listed or opened_object(inner.get("data")).get("spans"))
    first = opened_object(listed[0]) if isinstance(listed, list) and listed else {}
    return "scopeSpans" in first or tool_of(first) is not None


def _spans_of_logs(records: list[Json]) -> list[Json]:
    """OpenTelemetry may send a span's messages apart from it, as log records that name it."""
    spans: dict[Any, Json] = {}
    for record in records:
        attributes = _attributes(record.get("attributes"))
        body = _from_otlp(record.get("body", {}))
        event = {
            "name": record.get("eventName") or attributes.get("event.name"),
            "attributes": attributes | (body if isinstance(body, dict) else {}),
            "timeUnixNano": first_of(record, "timeUnixNano", "observedTimeUnixNano"),
        }
        ids = {key: record.get(key, "") for key in ("traceId", "spanId")}
        spans.setdefault(ids["spanId"], {**ids, "attributes": {}, "events": []})["events"].append(event)
    return list(spans.values())


def tool_of(row: Json) -> str | None:
    """The name of the tracing tool or the convention whose span this is, or None if it is no span."""
    if "call_type" in row and row.keys() & {"messages", "proxy_server_request"}:
        return "litellm"
    if "messages" in row:
        return None
    if "spanID" in row and "tags" in row:
        return "jaeger"
    if "span_kind" in row and row.keys() & {"context", "context.span_id"}:
        return "openinference"
    if "attributes" in row and (row.keys() & {"spanId", "span_id", "context"} or "gen_ai." in str(row["attributes"])):
        names = row["attributes"] if isinstance(row["attributes"], dict) else str(row["attributes"])
        if "mlflow.spanType" in names:
            return "mlflow"
        return "openinference" if "openinference.span.kind" in names else "opentelemetry"
    if "gen_ai.input.messages" in row:
        return "opentelemetry"
    if "run_type" in row and "inputs" in row:
        return "langsmith"
    kind = str(first_of(row, *_KIND_KEYS))
    has_sides = bool(row.keys() & {"input", "inputs", "output", "outputs"})
    is_linked = not row.keys().isdisjoint((*_TRACE_IDS, *_PARENT_IDS))
    if kind.lower() in KINDS and (has_sides + is_linked + kind.isupper() > 1) and "payload" not in row:
        return "langfuse" if kind.isupper() else "span"
    return "langfuse" if has_sides and row.keys() & _OF_A_TRACE else None


def to_span(tool: str, row: Json) -> Span:
    context = opened_object(row.get("context"))
    span = Span(
        trace=str(first_of(context, "trace_id") or first_of(row, *_TRACE_IDS) or ""),
        id=str(first_of(context, "span_id") or first_of(row, *_SPAN_IDS) or ""),
        parent=str(first_of(row, *_PARENT_IDS) or ""),
        name=str(first_of(row, "name", "operationName", "call_type") or ""),
        start=str(first_of(row, *_STARTS) or ""),
    )
    _READERS.get(tool, _read_attributes)(row, span)
    return span


def _read_observation(row: Json, span: Span) -> None:
    """Langfuse, LangSmith and their like give a span an input and an output, and keep the rest as metadata."""
    metadata = opened_object(row.get("metadata"))
    span.kind = kind_of(first_of(row, *_KIND_KEYS))
    span.input, span.output = first_of(row, "input", "inputs"), first_of(row, "output", "outputs")
    span.attributes = dotted(opened_object(metadata.get("attributes")))
    extra = opened_object(row.get("extra"))
    span.settings = [first_of(row, "modelParameters", "model_parameters"), extra.get("invocation_params"), metadata]
    if row.get("error") or row.get("level") == "ERROR":
        span.error = str(first_of(row, "error", "statusMessage", "status_message") or "its level is ERROR")


def _read_litellm(row: Json, span: Span) -> None:
    span.kind = "model" if _LITELLM_MODEL_CALL.search(str(row["call_type"])) else "other"
    sent = opened_object(row.get("proxy_server_request"))
    parameters = opened_object(row.get("model_parameters"))
    messages = opened(row.get("messages"))
    span.input = {"messages": messages, "system": parameters["system"]} if parameters.get("system") else messages
    span.input = span.input or sent.get("body") or sent
    span.output = row.get("response")
    span.settings = [parameters, row.get("optional_params"), sent]
    if row.get("status") == "failure":
        span.error = str(row.get("error_str") or "its status is failure")


def _read_jaeger(row: Json, span: Span) -> None:
    def pairs(listed: list[Json]) -> Json:
        return {pair["key"]: pair.get("value") for pair in listed}

    span.parent = span.parent or next((each["spanID"] for each in row.get("references") or ()), "")
    logs = [(pairs(log["fields"]), log.get("timestamp")) for log in row.get("logs") or ()]
    events = [{"name": fields.pop("event", ""), "attributes": fields, "timestamp": time} for fields, time in logs]
    tags = pairs(row["tags"])
    _read_attributes({"attributes": tags, "events": events, "status": tags.get("otel.status_code")}, span)


def _read_attributes(row: Json, span: Span) -> None:
    """OpenTelemetry's own shapes, in which a table may give each attribute a column."""
    columns = {key.removeprefix("attributes."): value for key, value in row.items() if "." in key and value != ""}
    attributes = span.attributes = dotted(columns | _attributes(row.get("attributes")))
    for event in opened(row.get("events")) or ():
        time = first_of(event, "timestamp", "timeUnixNano", "time")
        span.events.append(Event(str(event.get("name")), _attributes(event.get("attributes")), str(time or "")))
    span.input = first_of(attributes, "input.value", "mlflow.spanInputs", "langfuse.observation.input")
    span.output = first_of(attributes, "output.value", "mlflow.spanOutputs", "langfuse.observation.output")
    span.kind = _kind(row, span)
    status = first_of(row, "status", "status_code")
    code = first_of(status, "code", "status_code") if isinstance(status, dict) else status
    if code == 2 or "ERROR" in str(code):
        span.error = "its status is an error"


def _kind(row: Json, span: Span) -> Kind:
    attributes = span.attributes
    if operation := attributes.get("ai.operationId"):  # Vercel's outer span shows a whole run.
        return "model" if re.search(r"\.do(Generate|Stream)$", operation) else kind_of(operation[3:7])
    if kind := first_of(attributes, *_KIND_ATTRIBUTES) or row.get("span_kind"):
        return kind_of(opened(kind))
    if attributes.get("traceloop.span.kind"):
        return kind_of(attributes["traceloop.span.kind"])
    has_messages = any(key.startswith((*_MESSAGE_ATTRIBUTES, "gcp.vertex.agent.llm_request")) for key in attributes)
    has_events = any(event.name.startswith("gen_ai.") for event in span.events)
    return "model" if has_messages or has_events or "gen_ai.request.model" in attributes else "other"


def _attributes(value: Any) -> Json:
    value = opened(value) or {}
    return _from_otlp({"kvlistValue": {"values": value}}) if isinstance(value, list) else value


def _from_otlp(typed: Json) -> Any:
    """OTLP's JSON wraps each value in an object that names its type."""
    if not typed:
        return None
    ((kind, value),) = typed.items()
    kind = kind.replace("_v", "V")
    if kind == "kvlistValue":
        return {pair["key"]: _from_otlp(pair.get("value", {})) for pair in value.get("values", ())}
    if kind == "arrayValue":
        return [_from_otlp(item) for item in value.get("values", ())]
    return int(value) if kind == "intValue" else value


_READERS: dict[str, Callable[[Json, Span], None]] = {
    **dict.fromkeys(("langfuse", "langsmith", "span"), _read_observation),
    "litellm": _read_litellm,
    "jaeger": _read_jaeger,
}
