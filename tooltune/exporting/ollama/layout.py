"""Learns how a format lays out a conversation, by rendering short ones in which every part is a known mark.

The text that a message adds is whatever lies between the last mark of the message before it and its own last mark.
So one procedure serves our formats and any model's own template, and the Modelfile cannot drift from either.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import TemplateError

from tooltune.formats import ArrayFormat, Format
from tooltune.trace import Call, Tool, Turn

# A mark's owner: the message before, the message that is being learned, or any other.
_BEFORE, _THIS, _OTHER = "A", "B", "C"
# The tabs show whether the template trims a text, and the quote whether it writes it as JSON.
_MARK = re.compile(
    r'(?P<start>\t|\\t)?@@(?P<part>[a-z]+)(?P<owner>[ABC])(?P<json>\\?)"@@(?P<end>\t|\\t)?'
    r"|zz(?P<word>name|tools|arguments)(?P<whose>[ABC])zz"
)
_TOOL = Tool("zztoolzz", "zzdescriptionzz")
_OTHER_TOOL = Tool("other", "Else.", {"type": "object", "properties": {"a": {"type": "string", "description": "B."}}})


@dataclass(frozen=True)
class Slot:
    """A place for a part of the request: system, tools, content, thought, name or arguments."""

    part: str
    trims_start: bool = False
    trims_end: bool = False
    as_json: bool = False


Pieces = tuple[str | Slot, ...]


@dataclass(frozen=True)
class MessageKind:
    """What sets a message's text apart. A reply is `current` when no user message follows it."""

    role: str
    words: bool = True
    calls: bool = False
    thought: bool = False
    current: bool = False


@dataclass(frozen=True)
class Notation:
    """A relative of JSON, such as Python's literals."""

    around_key: tuple[str, str]
    around_text: tuple[str, str]
    comma: str
    constants: tuple[str, ...]


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one. Each is `lead`, its key, and its value between two texts."""

    lead: str
    between: str
    around_text: tuple[str, str]
    around_other: tuple[str, str]
    # How true, false and null are spelt, and the characters of a string that are escaped.
    constants: tuple[str, ...]
    escapes: dict[str, str]
    sorts_keys: bool
    # How lists and objects are written, unless that is as JSON.
    notation: Notation | None


class Layout:
    """The pieces of one format's prompts. `pinned` tools are those whose exact text is wanted."""

    def __init__(self, fmt: Format, pinned: Sequence[Tool]) -> None:
        self._fmt = fmt
        self._before_tools, self._after_tools = self._around_tools(pinned)
        self.pairs = self._learn_pairs()

    def tool_text(self, *tools: Tool) -> str:
        """What these tools add to a prompt."""
        return self._listed(tools).removeprefix(self._before_tools).removesuffix(self._after_tools)

    @property
    def between_tools(self) -> str:
        single = self.tool_text(_TOOL)
        return self.tool_text(_TOOL, _TOOL).removeprefix(single).removesuffix(single)

    @property
    def tool_style(self) -> str:
        """`compact` or `json`, which the Modelfile can write from a request, or else `other`."""
        if isinstance(self._fmt, ArrayFormat):
            return "compact"
        return "json" if self._standard_text(_OTHER_TOOL) in self._listed([_OTHER_TOOL]) else "other"

    @property
    def bare_tool(self) -> list[str]:
        """The texts around the name and the description of a tool with no parameters."""
        return re.split(f"({_TOOL.name}|{_TOOL.description})", self.tool_text(_TOOL))

    def opening(self, system: bool, tools: bool) -> Pieces:
        """The start of the prompt, to the end of the system prompt or the tools."""
        try:
            return self._split(_start(system), tools, [_message(MessageKind("user"), _THIS)])[0]
        except TemplateError:  # Some templates need tools, and some take no system prompt.
            return ()

    def message(self, before: str, kind: MessageKind) -> Pieces | None:
        """What a message adds after what `before` names, or None if the template refuses that."""
        history, tools = _HISTORIES[before]
        if before == kind.role == "tool":
            history = [_QUESTION, _message(_CALLS, _OTHER, calls=2), history[-1]]
        for calls in (2, 1):  # The template may take only one call at a time.
            with suppress(TemplateError):
                return self._split(history, tools, _followed(kind, calls))[1]
        return None

    def closing(self, before: str) -> Pieces | None:
        """The end of the prompt, where the reply starts."""
        history, tools = _HISTORIES[before]
        try:
            return self._split(history, tools, [])[1]
        except TemplateError:
            return None

    def _listed(self, tools: Sequence[Tool]) -> str:
        return self._fmt.prompt(tools, [Turn("user", "Hello")])

    def _standard_text(self, tool: Tool) -> str:
        if isinstance(self._fmt, ArrayFormat):
            return self._fmt.listing(tool)
        return json.dumps(self._fmt.shown(tool).as_written())

    def _around_tools(self, pinned: Sequence[Tool]) -> tuple[str, str]:
        if self.tool_style != "other":
            before, _, after = self._listed([_OTHER_TOOL]).partition(self._standard_text(_OTHER_TOOL))
            return before, after
        prompts = [self._listed([tool]) for tool in (_TOOL, _OTHER_TOOL, *pinned)]
        return os.path.commonprefix(prompts), os.path.commonprefix([prompt[::-1] for prompt in prompts])[::-1]

    def _after_name(self, arguments: dict[str, object]) -> str:
        """The rest of a prompt, from the name of a call with these arguments."""
        turns = [Turn("user", "Hello"), Turn("assistant", calls=(Call("zzcallzz", arguments),)), Turn("tool", "Done")]
        return self._fmt.prompt([_TOOL], turns).partition("zzcallzz")[2]

    def _learn_pairs(self) -> Pairs | None:
        """None where arguments are written as JSON."""
        one = self._after_name({"zzkey": "zzvalue"})
        if '{"zzkey": "zzvalue"}' in one:
            return None
        none = self._after_name({})
        start = len(os.path.commonprefix([none, one]))

        def written(arguments: dict[str, object]) -> str:
            return self._after_name(arguments)[start:].removesuffix(none[start:])

        return _read_pairs(written)

    def _marked(self, turns: list[Turn], tools: bool) -> str:
        """The prompt, with marks in place of the tool list and the arguments too."""
        text = self._fmt.prompt([_TOOL] if tools else [], turns).replace(self.tool_text(_TOOL), f"zztools{_BEFORE}zz")
        for owner in (_BEFORE, _THIS, _OTHER):
            key = f"zzkey{owner}"
            written = json.dumps({key: "zzvalue"})
            if self.pairs:
                written = self.pairs.lead + key + "zzvalue".join(self.pairs.around_text)
            text = text.replace(written, f"zzarguments{owner}zz")
        return text

    def _split(self, history: list[Turn], tools: bool, following: list[Turn]) -> tuple[Pieces, Pieces]:
        """The pieces up to the history's last mark, and from there to this message's last mark or the prompt's end."""
        text = self._marked(history + following, tools)
        marks = list(_MARK.finditer(text))
        # A result may repeat the name of its call, so a name ends nothing.
        ends = {mark["owner"] or mark["whose"]: mark.end() for mark in marks if mark["word"] != "name"}
        start = ends.get(_BEFORE, 0)
        end = ends.get(_THIS, start) if following else len(text)
        if any(mark["owner"] == _OTHER for mark in marks if start <= mark.start() < end):
            raise TemplateError("the template leaves the message out, or moves it")
        return _pieces(text[:start]), _pieces(text[start:end])


def _read_pairs(written: Callable[[dict[str, object]], str]) -> Pairs:
    """`written` gives the text of these arguments."""
    single = written({"zzkey": "zzvalue"})
    lead, before_text, after_text = re.split("zzkey|zzvalue", single)
    _, before_other, after_other = re.split("zzkey|12345", written({"zzkey": 12345}))
    double = written({"zzkey": "zzvalue", "zzlast": "zzvalue"})
    backwards = written({"zzlast": 1, "zzkey": 1})

    def spelt(value: object) -> str:
        return written({"zzkey": value}).partition("zzkey" + before_other)[2].removesuffix(after_other)

    inside = {char: written({"zzkey": f"zzz{char}zzz"}).split("zzz")[1] for char in "\\\"'\n\r\t"}
    return Pairs(
        lead=lead,
        between=double.removeprefix(single).removesuffix(single.replace("zzkey", "zzlast")),
        around_text=(before_text, after_text),
        around_other=(before_other, after_other),
        constants=tuple(map(spelt, (True, False, None))),
        escapes={char: escape for char, escape in inside.items() if escape != char},
        sorts_keys=backwards.index("zzkey") < backwards.index("zzlast"),
        notation=_read_notation(spelt),
    )


def _read_notation(spelt: Callable[[object], str]) -> Notation | None:
    nested = {"zzin": [1, 2]}
    shape = re.fullmatch(r"\{(.*)zzin(.*)\[1(.*)2\]\}", spelt(nested))
    if not shape or shape[0] == json.dumps(nested):
        return None
    before_text, _, after_text = spelt(["zztext"])[1:-1].partition("zztext")
    constants = tuple(spelt([value])[1:-1] for value in (True, False, None))
    return Notation((shape[1], shape[2]), (before_text, after_text), shape[3], constants)


def _pieces(text: str) -> Pieces:
    pieces: list[str | Slot] = []
    place = 0
    for mark in _MARK.finditer(text):
        slot = Slot(mark["word"])
        if mark["part"]:
            slot = Slot(mark["part"], not mark["start"], not mark["end"], bool(mark["json"]))
        pieces += [text[place : mark.start()], slot]
        place = mark.end()
    return tuple(piece for piece in [*pieces, text[place:]] if piece)


def _text(part: str, owner: str) -> str:
    return f'\t@@{part}{owner}"@@\t'


def _message(kind: MessageKind, owner: str, calls: int = 1) -> Turn:
    call = Call(f"zzname{owner}zz", {f"zzkey{owner}": "zzvalue"})
    return Turn(
        kind.role,  # type: ignore[arg-type]
        content=_text("content", owner) if kind.words else "",
        calls=(call,) * calls if kind.calls else (),
        thought=_text("thought", owner) if kind.thought else "",
    )


def _start(system: bool) -> list[Turn]:
    return [Turn("system", _text("system", _BEFORE))] if system else []


def _followed(kind: MessageKind, calls: int) -> list[Turn]:
    """The message, and what must follow it to make it of that kind."""
    turns = [_message(kind, _THIS, calls)]
    if kind.calls:
        turns += [_RESULT] * calls
    if kind.role == "assistant" and not kind.current:
        turns += [_ANSWER, _QUESTION] if kind.calls else [_QUESTION]
    return turns


_WORDS = MessageKind("assistant")
_CALLS = MessageKind("assistant", words=False, calls=True)
_QUESTION = _message(MessageKind("user"), _OTHER)
_ANSWER = _message(_WORDS, _OTHER)
_RESULT = _message(MessageKind("tool"), _OTHER)
_AFTER_USER = [_message(MessageKind("user"), _BEFORE)]
_AFTER_RESULT = [_QUESTION, _message(_CALLS, _OTHER), _message(MessageKind("tool"), _BEFORE)]

# For each thing that may stand before a message: a conversation that ends with it, and whether it offers tools.
_HISTORIES: dict[str, tuple[list[Turn], bool]] = {
    "user": (_AFTER_USER, True),
    "words": ([_QUESTION, _message(_WORDS, _BEFORE)], True),
    "calls": ([_QUESTION, _message(_CALLS, _BEFORE)], True),
    "tool": (_AFTER_RESULT, True),
    "system": ([_QUESTION, _ANSWER, _message(MessageKind("system"), _BEFORE)], True),
    # A reply with neither words nor calls has no mark, so the message after it carries its text.
    "user+silence": ([*_AFTER_USER, Turn("assistant")], True),
    "tool+silence": ([*_AFTER_RESULT, Turn("assistant")], True),
    "start": (_start(False), False),
    "start+system": (_start(True), False),
    "start+tools": (_start(False), True),
    "start+system+tools": (_start(True), True),
}
STARTS = tuple(name for name in _HISTORIES if name.startswith("start"))
