"""What is left of a tool when Ollama has read it: a few keywords, and properties in alphabetical order."""

from dataclasses import replace
from typing import Any

from tooltune.trace import Json, Tool

KEYWORDS = ("type", "description", "enum", "items", "anyOf", "properties", "required")


def as_ollama_gives(tool: Tool) -> Tool:
    kept = _reduced({key: tool.schema.get(key) for key in ("properties", "required")})
    return replace(tool, written={"type": "object", "properties": {}} | kept)


def _reduced(schema: Any) -> Json:
    if not isinstance(schema, dict):
        return {}
    kept = {key: schema[key] for key in KEYWORDS if schema.get(key)}
    if isinstance(kept.get("items"), dict):
        kept["items"] = _reduced(kept["items"])
    else:
        kept.pop("items", None)
    if "anyOf" in kept:
        kept["anyOf"] = [_reduced(option) for option in kept["anyOf"]]
    if "properties" in kept:
        kept["properties"] = {name: _reduced(spec) for name, spec in sorted(kept["properties"].items())}
    return kept
