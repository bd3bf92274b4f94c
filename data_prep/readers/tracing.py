"""What tracing tools record of a model's call: OpenTelemetry's GenAI spans, and LangSmith's runs."""

from typing import Any

from tooltune.data_prep.readers.logs import Exchange, read_exchange, read_log
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import unpack
from tooltune.trace import Json

# An agent's own span shows only its last answer, as if it had needed no tool.
_MODEL_CALLS = (None, "chat", "generate_content", "text_completion")
_EARLY_ATTRIBUTES = ("gen_ai.prompt", "llm.input_messages")


def is_span(row: Json) -> bool:
    if "attributes" not in row:
        return "gen_ai.input.messages" in row
    return "gen_ai." in str(row["attributes"]) or bool(row.keys() & {"spanId", "span_id", "context"})


def spans_in(export: Json) -> list[Json]:
    """The spans of one OTLP export, each with the keys that mark it as a span."""
    scopes = [scope for resource in export["resourceSpans"] for scope in resource.get("scopeSpans", ())]
    return [{"attributes": [], "spanId": "", **span} for scope in scopes for span in scope.get("spans", ())]


def read_span(row: Json, repairs: set[str]) -> Exchange:
    """One span, whose attributes may be a mapping or OTLP's list."""
    attributes = unpack(row.get("attributes", row), repairs, "malformed_record") or {}
    if isinstance(attributes, list):
        attributes = _from_otlp({"kvlistValue": {"values": attributes}})
    operation = attributes.get("gen_ai.operation.name")
    if "gen_ai.input.messages" not in attributes and any(key.startswith(_EARLY_ATTRIBUTES) for key in attributes):
        raise BadRecord("unknown_format", "the span follows another convention than gen_ai.input.messages")
    if operation not in _MODEL_CALLS or not any(key.startswith("gen_ai.") for key in attributes):
        raise BadRecord("not_a_model_call", f"a span named {row.get('name')!r:.60}")
    if "gen_ai.input.messages" not in attributes:
        raise BadRecord("no_content", "the span holds no messages; turn on the capture of message content")
    system = attributes.get("gen_ai.system_instructions")
    request = {
        "messages": attributes["gen_ai.input.messages"],
        "tools": attributes.get("gen_ai.tool.definitions"),
        "system": unpack(system, repairs, "malformed_record") if str(system).lstrip().startswith("[") else system,
    }
    choices = unpack(attributes.get("gen_ai.output.messages"), repairs, "malformed_record")
    return read_exchange(request, choices and {"choices": [{"message": each} for each in choices]}, repairs)


def _from_otlp(typed: Json) -> Any:
    """OTLP's JSON wraps each value in an object that names its type."""
    if not typed:
        return None
    ((kind, value),) = typed.items()
    if kind == "kvlistValue":
        return {pair["key"]: _from_otlp(pair.get("value", {})) for pair in value.get("values", ())}
    if kind == "arrayValue":
        return [_from_otlp(item) for item in value.get("values", ())]
    return int(value) if kind == "intValue" else value


def read_run(row: Json, repairs: set[str]) -> Exchange:
    """One LangSmith run. LangChain's own runs keep the tools apart from the inputs."""
    if row["run_type"] not in ("llm", "chat_model"):
        raise BadRecord("not_a_model_call", f"a run of type {row['run_type']!r:.40}")
    if row.get("error"):
        raise BadRecord("no_response", f"the run failed: {row['error']!s:.100}")
    inputs = unpack(row["inputs"], repairs, "malformed_record")
    settings = (unpack(row.get("extra"), repairs, "malformed_record") or {}).get("invocation_params") or {}
    bound = {key: settings[key] for key in ("tools", "functions") if key in settings}
    return read_log({"request": {**bound, **inputs}, "response": row.get("outputs")}, repairs)
