"""The part of a Modelfile's template that writes a call's arguments, which Ollama hands it sorted by name."""

from collections.abc import Sequence
from typing import Any

from tooltune.exporting.ollama.go_template import Code, action, block, cases, quote, switch, text
from tooltune.exporting.ollama.layout import Notation, Pairs
from tooltune.formats.arguments import fields, layers
from tooltune.trace import Json, Tool

# Objects that lie deeper in a call's arguments keep Ollama's alphabetical order.
_ORDERED_DEPTH = 5


class ArgumentWriter:
    """`pairs` is None where arguments are written as JSON."""

    def __init__(self, pairs: Pairs | None) -> None:
        self._pairs = pairs
        # The templates that write a value, by the order of its keys and the template for each key's value.
        self._names: dict[tuple[tuple[str, str], ...], str] = {(): "value"}
        self._writers: dict[tuple[int, int], str] = {}

    def definitions(self, tools: Sequence[Tool]) -> Code:
        """Defines `arguments`, which gives these tools' calls the order of their schemas, and `json`."""
        pairs = self._pairs
        orders: dict[str, dict[str, str]] = {"": {}}
        orders |= {tool.name: self._order_of(tool.schema) for tool in tools}
        if pairs:
            by_name = {name: action("$ := .Arguments") + _pairs(pairs, order) for name, order in orders.items()}
        else:
            by_name = {name: action(f'template "{self._named(order)}" .Arguments') for name, order in orders.items()}
        code = block('define "arguments"', switch(".Name", by_name))
        for order, name in self._names.items():
            code += block(f'define "{name}"', _value(name, dict(order), pairs.notation if pairs else None))
        return code + block('define "json"', _value("json", {}, None))

    def _order_of(self, root: Json, schema: Any = None, depth: int = 0) -> dict[str, str]:
        """Each key, in order, with the template for its value. It is empty where alphabetical order is right."""
        schema = schema if depth else root
        if depth > _ORDERED_DEPTH:
            return {}
        known = fields(schema, root)
        if not known:
            items = [layer["items"] for layer in layers(schema, root) if "items" in layer]
            return self._order_of(root, items[0], depth + 1) if items else {}
        order = {key: self._writer_for(root, spec, depth + 1) for key, spec in known.items()}
        alphabetical = list(order) == sorted(order) and set(order.values()) == {"value"}
        return {} if alphabetical else order

    def _writer_for(self, root: Json, schema: Any, depth: int) -> str:
        """Definitions that name each other are reached by very many paths, so each is worked out once."""
        key = (id(schema), depth)
        if key not in self._writers:
            self._writers[key] = self._named(self._order_of(root, schema, depth))
        return self._writers[key]

    def _named(self, order: dict[str, str]) -> str:
        return self._names.setdefault(tuple(order.items()), f"value {len(self._names)}")


def _members(order: dict[str, str], between: str, member: Code) -> Code:
    """Runs `member` for each `$key` and `$value` of the mapping `$`: in this order, and then alphabetically."""
    body = block("if $more", text(between)) + action("$more = true") + member
    each = block("range $key, $value := $", body)
    if order:
        ranks = {f"eq $key {quote(key)}": action(f"$rank = {rank}") for rank, key in enumerate(order)}
        ranked = action(f"$rank := {len(order)}") + cases(ranks, []) + block("if eq $rank $pass", body)
        each = block(f"range $pass := {len(order) + 1}", block("range $key, $value := $", ranked))
    return action("$more := false") + each


def _value_of_key(order: dict[str, str], usual: str) -> Code:
    return switch("$key", {key: action(f'template "{name}" $value') for key, name in ({"": usual} | order).items()})


def _between(around: tuple[str, str], code: Code) -> Code:
    return text(around[0]) + code + text(around[1])


def _constants(variable: str, spellings: tuple[str, ...]) -> dict[str, Code]:
    spelt = zip(("true", "false", "null"), spellings, strict=True)
    return {f'eq (json {variable}) "{name}"': text(written) for name, written in spelt if written != name}


def _value(name: str, order: dict[str, str], notation: Notation | None) -> Code:
    """Writes a value in this notation, or as Python writes JSON. Go's own JSON has no spaces, and escapes `<`."""
    if notation:
        key = _between(notation.around_key, action("$key"))
        string = _between(notation.around_text, action('template "prose" .'))
    else:
        key = action('template "string" $key') + text(": ")
        string = action('template "string" .')
    comma = notation.comma if notation else ", "
    item = block("if $index", text(comma)) + action(f'template "{name}" $item')
    member = key + _value_of_key(order, "json" if name == "json" else "value")
    branches = {
        'eq $type "string"': string,
        'eq $type "[]interface {}" "[]string" "api.PropertyType"': _between(
            ("[", "]"), block("range $index, $item := .", item)
        ),
        'eq $type "bool" "float64" "<nil>"': cases(
            _constants(".", notation.constants) if notation else {}, action("json .")
        ),
    }
    return action('$type := printf "%T" .') + cases(branches, _between(("{", "}"), _members(order, comma, member)))


def _pairs(pairs: Pairs, order: dict[str, str]) -> Code:
    string = _between(pairs.around_text, action('template "escaped" $value'))
    other = _between(pairs.around_other, cases(_constants("$value", pairs.constants), _value_of_key(order, "value")))
    member = text(pairs.lead) + action("$key") + cases({'eq (printf "%T" $value) "string"': string}, other)
    return _members(order, pairs.between, member)
