"""Nested settings as plain dicts, before `config.checked` makes a config of them."""

import os
from collections.abc import Mapping
from typing import Any

from tooltune.trace import Json


def merged(settings: Json, changes: Json) -> Json:
    """The settings with the changes laid over them, section by section."""
    result = dict(settings)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(settings.get(key), dict)
        result[key] = merged(settings[key], value) if is_section else value
    return result


def plain(value: Any) -> Any:
    """As the command line would give it, and as YAML can hold it: paths become text, and tuples become lists."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
