"""The model's own tool format. Its template is used as it is, and handed messages that are already escaped."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.formats import tagged
from tooltune.formats.base import Format, Frame, TokenId
from tooltune.formats.escaping import ESCAPE_MARK, map_strings
from tooltune.formats.families import FAMILIES, HARMONY, HERMES, LLAMA, Family
from tooltune.formats.grammar import Constraint
from tooltune.formats.native_replies import ReplyReader
from tooltune.formats.template import render
from tooltune.trace import NO_TOOL_FITS, Call, Json, Reply, Tool, Turn, to_messages

OTHER_TARGETS = "Use target=hermes, json or hybrid, which work with any template."
_PROBE_SCHEMA = {"type": "object", "properties": {"count": {"type": "integer", "description": "How many."}}}
_PROBE_TOOLS = [Tool("probe_tool", "Only in the tool list.", _PROBE_SCHEMA)]
_PROBE_CALL = Call("probe_tool", {"count": 1})
_QUESTION = Turn("user", "Hello")
_CALLING = Turn("assistant", calls=(_PROBE_CALL,))


class NativeFormat(Format):
    name = "native"
    family: Family
    # Whether the template can write several calls in one reply.
    parallel = True

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.chat_template = frame.template
        self.family = self._find_family()
        self.has_grammar = self.family in (HERMES, LLAMA)
        self.parallel = self._writes(replace(_CALLING, calls=(_PROBE_CALL, _PROBE_CALL)))

    def _find_family(self) -> Family:
        """The first family whose reader finds the call that the template wrote. Each is tried in `self.family`."""
        self.family = HERMES
        try:
            if _PROBE_TOOLS[0].description not in self.prompt(_PROBE_TOOLS, [_QUESTION]):
                raise UsageError(
                    f"This model's chat template ignores tools, so it has no native format. {OTHER_TARGETS}"
                )
            whole = self._render(_PROBE_TOOLS, [_QUESTION, _CALLING], add_generation_prompt=False)
        except TemplateError as error:
            raise UsageError(
                f"This model's chat template cannot render a tool call ({error}). {OTHER_TARGETS}"
            ) from error
        written = whole.rpartition(_QUESTION.content)[2]
        if _PROBE_CALL.name not in written:
            raise UsageError(
                f"This model's chat template leaves out calls, so it has no native format. {OTHER_TARGETS}"
            )
        for family in FAMILIES:
            self.family = family
            if self._writes(_CALLING):
                return family
        raise UsageError(f"target=native does not know this model's form of call: {written[:200]!r}. {OTHER_TARGETS}")

    def _writes(self, turn: Turn) -> bool:
        """Whether the turn's calls can be written and read back."""
        try:
            return self.parse(self.target(_PROBE_TOOLS, [_QUESTION, turn]), _PROBE_TOOLS).calls == turn.calls
        except TemplateError:
            return False

    @property
    def portable_template(self) -> str:
        """The model's own, after a few lines where it would otherwise read the clock or llama.cpp's settings."""
        template = self.frame.template
        reads_date = "strftime_now" in template or "date_string" in template
        preamble = self._preamble() if reads_date or self._reshaping() else ""
        # llama.cpp turns thinking on wherever a template can think, whatever the template's own default.
        usual = self._render(_PROBE_TOOLS, [_QUESTION], True)
        if usual != self._render(_PROBE_TOOLS, [_QUESTION], True, enable_thinking=True):
            preamble += "{%- set enable_thinking = false -%}"
        return preamble + template

    @property
    def ends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.frame.end, self.end_of(_CALLING)]))

    @property
    def thinks(self) -> bool:
        """Whether a reply may start with a thought."""
        return self.family is HARMONY or self.family.thought[1] in self.frame.template

    @cached_property
    def opens_thought(self) -> bool:
        """Whether the prompt ends inside a thought, which the reply must then close."""
        return self.prompt(_PROBE_TOOLS, [_QUESTION]).rstrip().endswith("<think>")

    @cached_property
    def _call_end(self) -> str:
        """Some templates end a reply with calls in a token of its own."""
        whole = self._render(_PROBE_TOOLS, [_QUESTION, _CALLING], add_generation_prompt=False)
        ends_as_usual = whole.rstrip().endswith(self.frame.end)
        special = [family.call_end for family in FAMILIES if family.call_end in self.frame.control]
        used = [token for token in special if token in self.frame.template]
        return used[0] if used and not ends_as_usual else self.frame.end

    def end_of(self, turn: Turn) -> str:
        return self._call_end if turn.calls else self.frame.end

    def prompt(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        if not self.parallel and any(len(turn.calls) > 1 for turn in turns):
            raise TemplateError("the template takes only one call at a time")
        return self._render(tools, turns, add_generation_prompt=True)

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        """Raises `TemplateError` unless the text reads back as the same calls: a wrong one would be taught."""
        turn = turns[-1]
        turn = replace(turn, calls=tuple(self.arranged(call, tools) for call in turn.calls))
        # Only the kind of turn before a reply bears on its text, so a stand-in history of that kind is enough.
        history = [_QUESTION]
        if len(turns) > 1 and turns[-2].role == "tool":
            history += [_CALLING, Turn("tool", "Done")]
        text = self._continuation(history, turn)
        if self.parse(text, tools).calls != turn.calls:
            raise TemplateError("the template writes these calls in a way that does not read back")
        return text

    def _continuation(self, history: list[Turn], turn: Turn) -> str:
        """What follows the prompt when the turn is rendered as the last one."""
        opener, closer = self.family.thought
        prompt = self._render(_PROBE_TOOLS, history, add_generation_prompt=True)
        # A prompt may open a thought, or hold an empty one. The template need not repeat either in a finished turn.
        lead = re.search(rf"(?:{re.escape(opener)}\s*)?(?P<closed>{re.escape(closer)}\s*)?\Z", prompt)
        assert lead is not None
        if lead["closed"] and self.family is not HARMONY:
            turn = replace(turn, thought="")
        whole = self._render(_PROBE_TOOLS, [*history, turn], add_generation_prompt=False)
        if whole.startswith(prompt):
            text = whole.removeprefix(prompt)
        elif whole.startswith(prompt[: lead.start()]):
            text = whole[lead.start() :].removeprefix(opener)
            if not lead["closed"] and closer not in text:
                text = closer + text
        else:
            raise TemplateError("the reply does not continue the template's own prompt")
        # GLM's templates leave the token that ends a reply to the turn after it.
        end = self.end_of(turn)
        return text.rpartition(end)[0] if end in text else text

    def _render(
        self, tools: Sequence[Tool], turns: Sequence[Turn], add_generation_prompt: bool, **variables: bool
    ) -> str:
        text = render(
            self.frame.template,
            messages=[self._finished(message) for message in to_messages([self._safe(each, tools) for each in turns])],
            tools=[map_strings(self._listed(tool), self.escaper.prose) for tool in tools] or None,
            add_generation_prompt=add_generation_prompt,
            tt={"bos": self.frame.bos},
            **variables,
            **self.frame.tokens,
        )
        return text.replace(ESCAPE_MARK, "\\u")

    def _listed(self, tool: Tool) -> Json:
        return tool.listing if tool.listing and self._lists_json else self.shown(tool).as_written()

    @cached_property
    def _lists_json(self) -> bool:
        """Whether the template prints each tool whole. One that picks it apart needs OpenAI's shape."""
        return json.dumps(_PROBE_TOOLS[0].as_written()) in self.prompt(_PROBE_TOOLS, [_QUESTION])

    def _safe(self, turn: Turn, tools: Sequence[Tool]) -> Turn:
        """The turn as the template is given it: escaped, arranged, and never silent."""
        prose = self.escaper.prose
        if turn.role != "assistant":
            return Turn(turn.role, prose(turn.content))
        escape = self.escaper.marked if self.family.json_strings else prose
        arranged = [self.arranged(call, tools) for call in turn.calls]
        calls = tuple(Call(prose(call.name), map_strings(call.arguments, escape)) for call in arranged)
        words = spoken(turn).content
        if calls and turn.thought and self.family is HARMONY:
            # This template has one place for both, and refuses to choose.
            return Turn("assistant", "", calls, prose(f"{turn.thought}\n\n{words}".strip()))
        return Turn("assistant", prose(words), calls, prose(turn.thought))

    @staticmethod
    def _finished(message: Json) -> Json:
        """Some templates read a thought under another name, and Mistral's take only ids of nine letters and digits."""
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            call["id"] = call_id(call["id"])
        if "tool_call_id" in message:
            message["tool_call_id"] = call_id(message["tool_call_id"])
        return message

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> Reply:
        return self._reader.parse(text, tools)

    def words_so_far(self, text: str) -> str:
        return self._reader.words_so_far(text)

    def thought_closing(self, text: str) -> str:
        closer = self.family.thought[1]
        is_open = self.thinks and closer not in text and bool(self.parse(text).thought)
        return "" if not is_open else f"\n{closer}\n\n" if closer == "</think>" else closer

    @property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self.family, self.thinks, self.opens_thought, needs_closed_thought=self.frame.edition > 1)

    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: TokenId) -> str:
        if not self.has_grammar:
            raise UsageError(
                f"Guided decoding has no grammar for the {self.family.name} form of call. "
                "Decode without guidance, or train with target=hermes."
            )
        if self.family is LLAMA:
            return tagged.bare_grammar(tools, constraint)
        return tagged.tagged_grammar(tools, constraint, token_id, self.thinks)


def spoken(turn: Turn) -> Turn:
    """A model's own form has no way to say that no tool fits, other than in words."""
    silent = turn.role == "assistant" and not turn.calls and not turn.content
    return replace(turn, content=NO_TOOL_FITS) if silent else turn


def call_id(plain: str) -> str:
    """`call_7` as `call00007`."""
    return "call" + plain.removeprefix("call_").zfill(5)
