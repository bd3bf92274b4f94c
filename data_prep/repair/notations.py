"""Finds a call that was left in a reply's words or thought, where it would be taught as an answer."""

import re
from collections.abc import Collection

from tooltune.trace import Turn

# The marks of the model families and agent frameworks. Those that prose may quote must be followed by a call's start.
_MARKED = re.compile(
    r"(?:<tool_calls?>|<functioncall>|<function_call>|<TOOLCALL>|\[TOOL_CALLS\]|\n(?:Action|Function) Input:)\s*[{\[]"
    r"|<function=[\w.-]+>|invoke name=\"|<\|python_tag\|>|<\|tool_call\w*\|?>|<｜tool▁call|<start_function_call>"
    r"|to=functions\.|\[ARGS\]|<arg_key>|</parameter>\s*</(?:[\w:]*invoke|function)>|<\|action_start\|>"
    r"|(?:\A|\n|[}>])\s*</(?:[\w:]*tool_calls?|function_calls)>\s*\Z"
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

# Whatever the notation, a call has its tool's name next to markup. These look at what stands on either side of it.
_MARKUP_BEFORE = re.compile(
    r"""(?:<[^<>\s]{0,30}(?:call|tool|func|invoke|name|action)[^<>\n]{0,30}>\s*(?:\w+[:.])?|<\w+ \w+=["']"""
    r"""|\[[A-Z_]{4,}\]\s*|✿\W*|(?:functions|default_api)\."""
    r"""|(?:^|\n)\W*(?:action|tool|function)(?:[ _](?:name|call))?:\s*)\Z""",
    re.IGNORECASE,
)
_MARKUP_AFTER = re.compile(
    r"""\(\s*(?:\w+\s*=\s*["'\[{\d]|\{\s*["'])|[^\w\s.,;(]{0,4}\s*\{\s*["']\w+["']\s*:|\s*<\||\s*```json"""
)
_NEAR = 80


def is_call_as_text(turn: Turn, offered: Collection[str]) -> bool:
    """Whether a step holds a call in a notation that no reader took."""
    if turn.calls:
        return bool(turn.content and _MARKED.search(turn.content))
    # A thought may well weigh a call up and decide against it. With no answer after it, the call was meant.
    if turn.thought and not turn.content.strip() and _holds_call(turn.thought, offered):
        return True
    return bool(turn.content) and (_holds_call(turn.content, offered) or bool(_MARKED.search(turn.thought)))


def _holds_call(text: str, offered: Collection[str]) -> bool:
    if _MARKED.search(text) or _BRACKETED.match(text) or _is_json_call(text, offered):
        return True
    named = [name for name in offered if name in text]
    return bool(named) and (_opens_with_tool(text, named) or any(_is_beside_markup(text, name) for name in named))


def _is_json_call(text: str, offered: Collection[str]) -> bool:
    """JSON that names a tool and its arguments. With no tool list to go by, the reply must be nothing else."""
    names = _NAMED_IN_JSON.findall(text) if _ARGUMENTS_IN_JSON.search(text) else []
    if not offered:
        return bool(names) and text.lstrip().startswith(("[", "{"))
    return any(name in offered for name in names)


def _opens_with_tool(text: str, offered: Collection[str]) -> bool:
    start = _FENCE.sub("", text[:400], count=1).lstrip(_OPENERS)
    return any(start.startswith(name) and _ARGUMENTS_FOLLOW.match(start, len(name)) for name in offered)


def _is_beside_markup(text: str, name: str) -> bool:
    for match in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", text):
        before = text[max(0, match.start() - _NEAR) : match.start()]
        is_tag = before.endswith("<") and (f"</{name}>" in text or "/>" in text)
        if is_tag or _MARKUP_BEFORE.search(before) or _MARKUP_AFTER.match(text, match.end()):
            return True
    return False
