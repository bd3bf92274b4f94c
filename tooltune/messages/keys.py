"""What becomes of a key that no reader lists."""

import re
from collections.abc import Set
from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.trace import Json

_MASK_NAME = re.compile(r"mask|loss|train|weight|label|learn|ignore|skip|exclude", re.IGNORECASE)
_TEXT_NAME = re.compile(
    r"(tool|call|func|action|arg|param|input|result|output|observ|prompt|system|instruct|content|text|body|answer)"
    r"(?!.*id$)",
    re.IGNORECASE,
)
# An id, a model's name or a time.
_LABEL = re.compile(r"[\w.:/@+-]*|[\d:./T+Z -]*")
_CALL_NAMES = {"name", "tool", "tool_name", "toolName", "function", "action"}
_CALL_ARGUMENTS = {"arguments", "args", "input", "parameters", "tool_input", "action_input"}
_CALL_IN_TEXT = re.compile(r"""["'](name|tool|tool_name)\\*["']\s*:.*["'](arguments|args|input)\\*["']\s*:""")


def first_of(value: Json, *keys: str) -> Any:
    """What stands under the first of these keys that is not null. SDKs write the keys that they do not use as null."""
    for key in keys:
        if value.get(key) is not None:
            return value[key]
    return None


def refuse_unknown(value: Json, known: Set[str], what: str) -> None:
    """Raises if a key that is not known could hold a call, a result, a mask or a prompt."""
    if value.keys() <= known:
        return
    for key, item in value.items():
        if key not in known and _could_matter(key, item):
            raise unknown_key(key, what)


def unknown_key(key: str, what: str) -> BadRecord:
    return BadRecord("unknown_key", f"{what} has {key!r:.60}, which is not read; rename it, or move it under metadata")


def _could_matter(key: str, value: Any) -> bool:
    if value in (None, "", [], {}):
        return False
    if isinstance(value, int | float):
        return bool(_MASK_NAME.search(key))
    if _MASK_NAME.search(key) or _TEXT_NAME.search(key):
        return True
    if isinstance(value, str):
        return not _LABEL.fullmatch(value)
    inside = value.values() if isinstance(value, dict) else value
    return not all(item is None or isinstance(item, int | float) for item in inside)


def holds_call(value: Any) -> bool:
    """Whether something in the shape of a call stands anywhere in the value."""
    if isinstance(value, str):
        return bool(_CALL_IN_TEXT.search(value[:2000]))
    if isinstance(value, list):
        return any(map(holds_call, value))
    if not isinstance(value, dict):
        return False
    if value.keys() & _CALL_NAMES and value.keys() & _CALL_ARGUMENTS:
        return "description" not in value  # With one, it is a tool.
    return any(map(holds_call, value.values()))
