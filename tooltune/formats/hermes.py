"""The hermes format: the `<tool_call>` form that runtimes parse, on a model that has no form of its own."""

import json
from collections.abc import Sequence
from functools import cached_property

from tooltune.formats.base import TokenId
from tooltune.formats.escaping import Escaper
from tooltune.formats.grammar import Constraint
from tooltune.formats.own import OwnFormat
from tooltune.formats.tagged import CLOSE, OPEN, read_tagged, tagged_grammar, words_before
from tooltune.formats.template import jinja_source
from tooltune.trace import NO_TOOL_FITS, Json, Reply, Tool, Turn

_TAGS = [OPEN, CLOSE, "<tool_response>", "</tool_response>", "<tools>", "</tools>"]
_BEFORE_TOOLS = "You can call these tools:\n<tools>\n"
_AFTER_TOOLS = (
    "</tools>\n\nTo call one, write its name and arguments as JSON between tags:\n"
    '<tool_call>\n{"name": "...", "arguments": {...}}\n</tool_call>'
)


class HermesFormat(OwnFormat):
    name = "hermes"
    result_open = "<tool_response>\n"
    result_close = "\n</tool_response>"
    result_gap = "\n"

    @cached_property
    def escaper(self) -> Escaper:
        # A runtime's parser looks for the tags whether or not they are tokens.
        return Escaper([*self.frame.control, *_TAGS])

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        turn = turns[-1]
        words = self.escaper.prose(turn.content.strip(" \t\r\n"))
        parts = [words] if words else []
        parts += [f"{OPEN}\n{self._call_json(call, tools)}\n{CLOSE}" for call in turn.calls]
        return "\n".join(parts) or NO_TOOL_FITS

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> Reply:
        try:
            words, calls = read_tagged(text)
        except (ValueError, RecursionError):
            return Reply(text, None)
        return Reply(text, tuple(calls), words.strip())

    def words_so_far(self, text: str) -> str:
        return words_before(OPEN, text)

    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: TokenId) -> str:
        return tagged_grammar(tools, constraint, token_id)

    def _system(self, system: str, tools: Sequence[Tool]) -> str:
        parts = [self.escaper.prose(system)] if system else []
        if tools:
            listed = [tool.listing or self.shown(tool).as_written() for tool in tools]
            lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in listed)
            parts.append(_BEFORE_TOOLS + self.escaper.json(lines) + _AFTER_TOOLS)
        return "\n\n".join(parts)

    def _settings(self) -> Json:
        texts = {"before_tools": _BEFORE_TOOLS, "after_tools": _AFTER_TOOLS, "no_tool_fits": NO_TOOL_FITS}
        return super()._settings() | texts

    def _macros(self) -> str:
        return jinja_source("hermes")
