"""Nested settings as plain dicts, before `config.checked` makes a config of them."""

import os
from collections.abc import Mapping
from typing import Any

from tooltune.data_prep.sources import with_rows_saved
from tooltune.trace import Json

_SOURCE_KEYS = (("data", "path"), ("eval", "path"), ("eval", "tasks"), ("eval", "shots_path"))


def merged(settings: Json, changes: Json) -> Json:
    """The settings with the changes laid over them, section by section."""
    result = dict(settings)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(settings.get(key), dict)
        result[key] = merged(settings[key], value) if is_section else value
    return result


def from_python(settings: Json) -> Json:
    """What a program passed, as the command line would give it. Records in memory go to a file in the cache."""
    for section, key in _SOURCE_KEYS:
        given = settings.get(section)
        if isinstance(given, Mapping) and key in given:
            settings = settings | {section: {**given, key: with_rows_saved(given[key])}}
    return _plain(settings)


def _plain(value: Any) -> Any:
    """Paths become text and tuples become lists, so that YAML can hold them."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
