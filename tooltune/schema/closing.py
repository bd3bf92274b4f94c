"""Rewrites a schema into the one plain form that the checks and the grammar work on.

In that form `allOf` is merged, `anyOf` and `oneOf` stand alone with the rest of their schema moved into each branch,
`$ref` stands alone and points into `$defs`, and an object takes no key that it does not list unless it says so.
"""

from dataclasses import dataclass, replace
from typing import Any

from tooltune.schema.dialects import mend_enum, types_of
from tooltune.schema.references import References
from tooltune.trace import Json

Schema = Json | bool

# Unions inside `allOf` multiply.
_MAX_SCHEMAS = 50_000
# Keywords that say nothing of which values are allowed.
_NOTES = {
    *("title", "description", "default", "examples", "example", "format", "deprecated", "discriminator"),
    *("$schema", "$id", "$anchor", "$comment", "$defs", "definitions"),
}
_MERGED = {"$ref", "allOf", "anyOf", "oneOf", "nullable", "type", "properties", "required"}
_VALUE_SCHEMAS = ("items", "additionalProperties")
# These test a part of the value, so the objects in them stay open.
_TEST_SCHEMAS = {"not", "if", "then", "else", "contains", "propertyNames"}


def closed(schema: Json, top: bool = True) -> Json:
    """The plain form. A tool's own parameters (`top`) are closed even if they list no key."""
    closer = _Closer(schema)
    plain = closer.plain([schema], _Place(top=top))
    root = plain if isinstance(plain, dict) else {"allOf": [plain]}
    return {**root, "$defs": closer.definitions} if closer.definitions else root


@dataclass(frozen=True)
class _Place:
    top: bool = False
    close: bool = True
    # The unions and `nullable` flags that are already decided, by their schema's id and keyword.
    decided: frozenset[tuple[int, str]] = frozenset()
    # The keys of the other branches of an `anyOf`, which may be given together with this branch's.
    shared_keys: tuple[str, ...] = ()

    def deciding(self, facet: Json, keyword: str) -> "_Place":
        return replace(self, decided=self.decided | {(id(facet), keyword)})


class _Closer:
    def __init__(self, root: Json) -> None:
        self._references = References(root)
        self._names: dict[tuple[tuple[int, ...], _Place], str] = {}
        self._count = 0
        self.definitions: dict[str, Schema] = {}

    def plain(self, schemas: list[Any], place: _Place) -> Schema:
        """The plain form of what all these schemas ask together."""
        self._count += 1
        if self._count > _MAX_SCHEMAS:
            raise ValueError("the schema has too many branches")
        if len(schemas) == 1 and not place.top and _is_bare_type(schemas[0]):
            return {"type": schemas[0]["type"]}
        if any(schema is False for schema in schemas):
            return False
        facets = self._references.facets(schemas)
        references = [facet["$ref"] for facet in facets if "$ref" in facet]
        if not references:
            return self._decided(facets, place)
        if broken := [each for each in references if self._references.target(each) is None]:
            return {"$ref": f"#/not-found/{broken[0]}"}
        return self._defined(facets, place)

    def _defined(self, facets: list[Json], place: _Place) -> Schema:
        """What is reached by reference is rewritten once, which also ends a recursion."""
        key = (tuple(id(facet) for facet in facets if facet.keys() - _NOTES - {"$ref", "allOf"}), place)
        if key not in self._names:
            self._names[key] = f"d{len(self._names)}"
            self.definitions[self._names[key]] = self._decided(facets, place)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _decided(self, facets: list[Json], place: _Place) -> Schema:
        for facet in facets:
            if facet.get("nullable") is True and (id(facet), "nullable") not in place.decided:
                return {"anyOf": [self._decided(facets, place.deciding(facet, "nullable")), {"type": "null"}]}
        for facet in facets:
            for keyword in ("anyOf", "oneOf"):
                if facet.get(keyword) and (id(facet), keyword) not in place.decided:
                    return self._union(facets, facet[keyword], keyword, place.deciding(facet, keyword))
        return self._merged(facets, place)

    def _union(self, facets: list[Json], branches: list[Any], keyword: str, place: _Place) -> Schema:
        if keyword == "anyOf" and any("properties" in facet or facet.get("type") == "object" for facet in facets):
            keys = [key for facet in self._references.facets(branches) for key in facet.get("properties", ())]
            place = replace(place, shared_keys=(*place.shared_keys, *keys))
        return {keyword: [self.plain([*facets, branch], place) for branch in branches]}

    def _merged(self, facets: list[Json], place: _Place) -> Schema:
        out: Json = {}
        if typed := [types_of(facet) for facet in facets if facet.get("type")]:
            kinds = _common_types(typed)
            if not kinds:
                return False
            out["type"] = kinds[0] if len(kinds) == 1 else kinds
        inside = _Place(close=place.close)
        own = [_own_keywords(facet) for facet in facets]
        for keyword in _VALUE_SCHEMAS:
            if values := [each.pop(keyword) for each in own if keyword in each]:
                out[keyword] = self.plain(values, inside)
        for keywords in filter(None, own):
            rewritten = {keyword: self._keyword(keyword, value, inside) for keyword, value in keywords.items()}
            if rewritten.keys() & out.keys():
                out.setdefault("allOf", []).append(rewritten)
            else:
                out |= rewritten
        self._add_keys(out, facets, place)
        return mend_enum(out)

    def _keyword(self, keyword: str, value: Any, inside: _Place) -> Any:
        if keyword == "prefixItems":
            return [self.plain([each], inside) for each in value]
        if keyword == "patternProperties":
            return {pattern: self.plain([each], inside) for pattern, each in value.items()}
        if keyword == "dependentSchemas":
            return {name: self.plain([each], _Place(close=False)) for name, each in value.items()}
        return self.plain([value], _Place(close=False)) if keyword in _TEST_SCHEMAS else value

    def _add_keys(self, out: Json, facets: list[Json], place: _Place) -> None:
        listed: dict[str, list[Any]] = {}
        for facet in facets:
            for name, schema in facet.get("properties", {}).items():
                listed.setdefault(name, []).append(schema)
        required = list(dict.fromkeys(name for facet in facets for name in facet.get("required", ()) if name))
        if listed or place.top:
            properties = {name: self.plain(schemas, _Place(close=place.close)) for name, schemas in listed.items()}
            for name in (*required, *place.shared_keys, *_conditional_keys(out)):
                properties.setdefault(name, {})
            out["properties"] = properties
            if place.close and "patternProperties" not in out:
                out.setdefault("additionalProperties", False)
        if place.close and not place.decided:
            # Real schemas require keys that they have renamed or lost, and no call could give those.
            required = [name for name in required if name in listed]
        if required:
            out["required"] = required


def _is_bare_type(schema: Any) -> bool:
    """Most parameters have a type and notes, and nothing to rewrite."""
    return isinstance(schema, dict) and schema.keys() - _NOTES == {"type"}


def _common_types(typed: list[list[str]]) -> list[str]:
    def admits(kinds: list[str], kind: str) -> bool:
        return kind in kinds or (kind == "integer" and "number" in kinds)

    named = dict.fromkeys(kind for kinds in typed for kind in kinds)
    return [kind for kind in named if all(admits(kinds, kind) for kinds in typed)]


def _own_keywords(facet: Json) -> Json:
    """The keywords that need no merging of their own, respelled where OpenAPI 3.0 or an older draft differs."""
    own = {key: value for key, value in facet.items() if key not in _NOTES and key not in _MERGED}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(own.get(flag), bool):
            is_open = own.pop(flag)
            if is_open and bound in own:
                own[flag] = own.pop(bound)
    if isinstance(own.get("items"), list):
        own["prefixItems"] = own.pop("items")
        if "additionalItems" in own:
            own["items"] = own.pop("additionalItems")
    if "unevaluatedProperties" in own:  # The same thing, once all facets are merged.
        own["additionalProperties"] = own.pop("unevaluatedProperties")
    return own


def _conditional_keys(plain: Json) -> list[str]:
    tests = [plain.get("then"), plain.get("else"), *plain.get("dependentSchemas", {}).values()]
    for extra in plain.get("allOf", ()):
        tests += [extra.get("then"), extra.get("else")]
    return [name for test in tests if isinstance(test, dict) for name in test.get("properties", ())]
