"""Follows `$ref` and `allOf` inside one schema. Nothing is ever fetched."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tooltune.trace import Json

if TYPE_CHECKING:
    from referencing._core import Resolver


class References:
    def __init__(self, root: Json) -> None:
        self._root = root

    @cached_property
    def _resolver(self) -> "Resolver[Any]":
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012

        return Registry().resolver_with_root(DRAFT202012.create_resource(self._root))

    def target(self, reference: Any) -> Json | bool | None:
        """What a `$ref` points to, or None if that is not in this schema."""
        from referencing.exceptions import Unresolvable

        try:
            found = self._resolver.lookup(reference).contents
        except (Unresolvable, ValueError, TypeError, AttributeError):
            return None
        return found if isinstance(found, dict | bool) else None

    def facets(self, schemas: Iterable[Any]) -> list[Json]:
        """The schemas, and all that they bring in by `$ref` and `allOf`. A value must satisfy every one."""
        found: dict[int, Json] = {}
        waiting = list(schemas)
        while waiting:
            schema = waiting.pop(0)
            if not isinstance(schema, dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            if "$ref" in schema:
                waiting.append(self.target(schema["$ref"]))
            waiting += schema.get("allOf", ())
        return list(found.values())
