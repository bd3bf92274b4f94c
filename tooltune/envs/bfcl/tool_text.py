"""BFCL's functions as the tools of a prompt: in tooltune's wording, or in the leaderboard's."""

import json

from tooltune.schema import normalise_parameters
from tooltune.trace import Json, Tool
from tooltune.utils.files import dumps

_SYNTAX = {"Python": "Python 3", "Java": "Java 8 SDK", "JavaScript": "JavaScript"}
_LISTS = {"Java": ("Array", "ArrayList"), "JavaScript": ("array",)}


def as_tool(function: Json, language: str) -> Tool:
    """With a valid JSON Schema, as a user's own tool would have."""
    parameters = function["parameters"]
    if language != "Python":
        properties = {name: _as_source(spec, language) for name, spec in parameters["properties"].items()}
        parameters = {**parameters, "properties": properties}
    return Tool(function["name"], function.get("description", ""), normalise_parameters(parameters))


def _as_source(spec: Json, language: str) -> Json:
    """The checker wants Java and JavaScript arguments as strings of source text, so the prompt asks for those."""
    kind = spec["type"] + (f" of {spec['items']['type']}" if "items" in spec else "")
    note = f"{spec.get('description', '')} {language} {kind}, as source text."
    rest = {key: value for key, value in spec.items() if key not in ("items", "properties")}
    if "properties" in spec:
        note += f" Keys: {dumps(spec['properties'])}"
    return rest | {"type": "string", "description": note}


def as_leaderboard_tool(function: Json, language: str) -> Tool:
    """With BFCL's own type names, and the notes that the leaderboard adds, which must be the same to the letter."""
    parameters = function["parameters"]
    if language != "Python":
        properties = {name: _as_leaderboard_source(spec, language) for name, spec in parameters["properties"].items()}
        parameters = {**parameters, "properties": properties}
    description = f"{function['description']} Note that the provided function is in {_SYNTAX[language]} syntax."
    listing = function | {"description": description, "parameters": parameters}
    return Tool(function["name"], description, normalise_parameters(parameters), listing=listing)


def _as_leaderboard_source(spec: Json, language: str) -> Json:
    spec = dict(spec)
    kind = spec["type"]
    if kind == "any":
        note = f" This parameter can be of any type of {language} object in string representation."
    else:
        note = f" This is {language} {kind} type parameter in string representation."
    if kind in _LISTS[language]:
        note += f" The list elements are of type {spec.pop('items')['type']}; they are not in string representation."
    if language == "JavaScript" and kind == "dict" and "properties" in spec:
        note += " The dictionary entries have the following schema; they are not in string representation. "
        note += json.dumps(spec.pop("properties"))
    return spec | {"type": "string", "description": spec["description"] + note}
