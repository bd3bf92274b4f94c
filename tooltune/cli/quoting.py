"""Quotes the values of overrides, so that Hydra takes a path or a name as it was typed."""

import dataclasses
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from tooltune.config import StudyRun, ToolformerRun

# Settings that take a path, or a list of paths.
_PATH_KEYS = {"data.path", "eval.path", "eval.shots_path"}
# Quoted text, a mapping, an interpolation or one of Hydra's sweep functions: the user is writing Hydra's own syntax.
_HYDRA_SYNTAX = re.compile(r"""null|(['"]).*\1|\{.*\}|.*\$\{.*|(choice|range|glob|sort|shuffle|tag|str)\(.*\)""", re.S)


def quoted(override: str) -> str:
    """The override, with its value in quotes where Hydra would refuse or change it."""
    head, equals, value = override.partition("=")
    key = head.lstrip("+~")
    if not equals or not value:
        return override
    if key in _text_keys():
        return f"{head}={_as_text(value, takes_list=key in _PATH_KEYS)}"
    is_odd = not value.isascii() or value.startswith(("<", "~")) or "@" in value
    return f"{head}={_in_quotes(value)}" if is_odd and value[0] not in "[{'\"" else override


@cache
def _text_keys() -> frozenset[str]:
    return frozenset({*_PATH_KEYS, *_typed_as_text(ToolformerRun), *_typed_as_text(StudyRun)})


def _typed_as_text(section: type, prefix: str = "") -> Iterator[str]:
    for name, kind in get_type_hints(section).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from _typed_as_text(kind, f"{prefix}{name}.")
        elif kind in (str, str | None):
            yield prefix + name


def _as_text(value: str, takes_list: bool) -> str:
    """Commas part the values of a list or a sweep, unless the whole is the name of a file."""
    if _HYDRA_SYNTAX.fullmatch(value):
        return value
    if takes_list and value.startswith("[") and value.endswith("]"):
        inner = value[1:-1]
        is_flat = inner and not set(inner) & set("[]{}'\"")
        return f"[{','.join(_one_text(each.strip()) for each in inner.split(','))}]" if is_flat else value
    if "," not in value or _exists(value.partition("@")[0]):
        return _one_text(value)
    if set(value) & set("'\""):
        return value
    return ",".join(each if each == "null" else _one_text(each.strip()) for each in value.split(","))


def _exists(name: str) -> bool:
    try:
        return Path(name).expanduser().exists()
    except (OSError, RuntimeError):  # Too long for a name, or the home of no user.
        return False


def _one_text(text: str) -> str:
    """Without quotes where it needs none, since sweeps label their jobs with the overrides."""
    try:
        (parsed,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return _in_quotes(text)
    return text if not parsed.is_sweep_override() and parsed.value() == text else _in_quotes(text)


def _in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
