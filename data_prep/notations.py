"""Finds a call that was left in a reply's words, where it would be taught as an answer."""

import re
from collections.abc import Collection

from tooltune.trace import Turn

# The marks of the model families and agent frameworks, each followed by the start of a call.
_MARKED = re.compile(
    r"(?:<tool_call>|<functioncall>|<function_call>|<TOOLCALL>|\[TOOL_CALLS\]|\nAction Input:)\s*[{\[]"
    r"|<function=[\w.-]+>|<invoke name=\"|<\|python_tag\|>|<\|tool_call\w*\|?>|<｜tool▁call"
)
# A Markdown link, as in `[print()](https://…)`, is no call.
_BRACKETED = re.compile(r"\s*\[[\w. -]+\((?:\w+=|\)\])(?!\()(?![^\]\n]*\]\()")
_FENCE = re.compile(r"\s*(?:```\w*\s*)?")
_NAMED_IN_JSON = re.compile(r"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*["']([^"']+)["']""")
_ARGUMENTS_IN_JSON = re.compile(r"""["'](?:arguments|args|parameters|input|tool_input|action_input)["']\s*:""")
# After a tool's name at the start of a reply: `(city=`, `("Oslo"`, `{"`, `-["`, `|<` and the like.
_ARGUMENTS_FOLLOW = re.compile(
    r"""\(\s*(?:\)\s*(?:$|[\]`])|[\w-]+\s*[=:]|["'{])"""
    r"""|\s*\{["']|\s*[-|:=>]+\s*[\[<{]["'\w]"""
)
_OPENERS = "[<({\"' \n"


def is_call_as_text(turn: Turn, offered: Collection[str]) -> bool:
    """Whether an answer in words is really a call, in a notation that no reader took."""
    text = turn.content
    if turn.calls or not text:
        return False
    if _MARKED.search(text) or _BRACKETED.match(text):
        return True
    return _is_json_call(text, offered) or _opens_with_tool(text, offered)


def _is_json_call(text: str, offered: Collection[str]) -> bool:
    """JSON that names a tool and its arguments. With no tool list to go by, the reply must be nothing else."""
    names = _NAMED_IN_JSON.findall(text) if _ARGUMENTS_IN_JSON.search(text) else []
    if not offered:
        return bool(names) and text.lstrip().startswith(("[", "{"))
    return any(name in offered for name in names)


def _opens_with_tool(text: str, offered: Collection[str]) -> bool:
    start = _FENCE.sub("", text[:400], count=1).lstrip(_OPENERS)
    return any(start.startswith(name) and _ARGUMENTS_FOLLOW.match(start, len(name)) for name in offered)
