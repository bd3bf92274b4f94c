"""Redacts likely API keys, and replaces halves of surrogate pairs, which no tokenizer or file takes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tooltune.data_prep.ledger import Draft
from tooltune.trace import Call, Tool, Trace

REDACTED = "REDACTED_KEY"

# One pattern for each start, because `re` finds a literal start much faster than a choice.
_KNOWN = [
    re.compile(pattern)
    for pattern in (
        r"sk(?<![\w-]sk)[-_](?=[\w-]{0,200}\d)[\w-]{20,}",
        r"AKIA[0-9A-Z]{16}",
        r"AIza[\w-]{35}",
        r"gh[pousr]_[A-Za-z0-9]{30,}",
        r"hf_[A-Za-z0-9]{30,}",
        r"xox[abprs]-[\w-]{20,}",
        r"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    )
]
_RANDOM = r"(?=[\w.-]{0,200}\d)(?=[\w.-]{0,200}[A-Za-z])[\w-][\w.-]{14,}[\w-]"
_NAME = r"(api|access|auth|secret|private|subscription|app)[-_ ]?(key|token)|secret|bearer|^(key|token|appid)$"
_SECRET_NAME, _SECRET_VALUE = re.compile(_NAME, re.I), re.compile(_RANDOM)
_AFTER_NAME = [
    re.compile(rf"""{end}[\\"'` ]{{0,4}}(?:[:=]| is)?[\\"'` ]{{0,4}}(?<![\w-])({_RANDOM})""")
    for end in ("key", "Key", "KEY", "token", "Token", "TOKEN", "secret", "Secret", "SECRET", "Bearer")
]
_HALF_PAIR = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _collect(values: Iterable[Any], strings: list[str], secrets: list[Any]) -> None:
    """Gathers every string, and the values that stand under a name such as `api_key`."""
    for value in values:
        if type(value) is str:
            strings.append(value)
        elif type(value) is dict:
            strings += value
            secrets += [value[name] for name in filter(_is_secret_name, value)]
            _collect(value.values(), strings, secrets)
        elif type(value) in (list, tuple):
            _collect(value, strings, secrets)


def _named_keys(secrets: list[Any]) -> set[str]:
    """Under a secret's name stands its value, or a schema with examples of it."""
    samples = [
        [each.get(key) for key in ("examples", "example", "default")] if type(each) is dict else each
        for each in secrets
    ]
    strings: list[str] = []
    _collect(samples, strings, [])
    return set(filter(_SECRET_VALUE.fullmatch, strings))


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _rewritten(trace: Trace, change: Callable[[str], str]) -> Trace:
    tools = [
        Tool(change(tool.name), change(tool.description), _mapped(tool.parameters, change)) for tool in trace.tools
    ]
    turns = [
        replace(
            turn,
            content=change(turn.content),
            thought=change(turn.thought),
            calls=tuple(Call(change(call.name), _mapped(call.arguments, change)) for call in turn.calls),
        )
        for turn in trace.turns
    ]
    return Trace(change(trace.id), tuple(tools), tuple(turns))


def keys_in(text: str) -> set[str]:
    keys = {match for pattern in _KNOWN for match in pattern.findall(text)}
    for pattern in _AFTER_NAME:
        for match in pattern.finditer(text):
            if _SECRET_NAME.search(text[max(0, match.start() - 14) : match.start(1)]):
                keys.add(match[1])
    return keys


def scrub(draft: Draft, redact: bool) -> None:
    trace = draft.trace
    parts = [(tool.name, tool.description, tool.parameters) for tool in trace.tools]
    calls = [(call.name, call.arguments) for turn in trace.turns for call in turn.calls]
    strings: list[str] = []
    secrets: list[Any] = []
    _collect([trace.id, parts, calls, [(turn.content, turn.thought) for turn in trace.turns]], strings, secrets)
    text = "\n".join(strings)
    if not text.isascii() and _HALF_PAIR.search(text):
        draft.trace = _rewritten(trace, lambda each: each.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        draft.note("broken_character_replaced")
    if not redact:
        return
    keys = keys_in(text) | _named_keys(secrets)
    if keys:
        pattern = re.compile("|".join(map(re.escape, sorted(keys, key=len, reverse=True))))
        draft.trace = _rewritten(draft.trace, lambda each: pattern.sub(REDACTED, each))
        draft.note("api_key_redacted")
