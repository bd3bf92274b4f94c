"""The model's own tool format: the Qwen and Hermes form, or Llama 3's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.formats.base import DECODER, Format, Frame, to_call
from tooltune.formats.grammar import Constraint, Rules
from tooltune.trace import NO_TOOL_FITS, Call, Reply, Tool, Turn

OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_ADVICE = "Use target=json or target=hybrid, which work with any template."


class NativeFormat(Format):
    name = "native"

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.chat_template = (
            self._macros + "{%- set tt_out = namespace(value=none) -%}{{- tt_messages(messages, tools, tt_out) -}}"
            "{%- set messages = tt_out.value -%}{{- tt_arrange(tools or none, none, tt_out) -}}"
            "{%- set tools = tt_out.value -%}{%- filter replace('\\ufdd0', '\\\\u') -%}"
            + self.frame.template.removesuffix("\n")
            + "{% endfilter %}"
        )
        tools, call = [Tool("probe_tool", "Only in the tool list.")], Call("probe_tool", {"probe": 1})
        turns = [Turn("user", "Hello"), Turn("assistant", calls=(call,))]
        try:
            prompt, target = self.prompt(tools, turns[:1]), self.target(tools, turns)
        except TemplateError as error:
            raise UsageError(f"This model's chat template cannot render a tool call ({error}). {_ADVICE}") from error
        if tools[0].description not in prompt or call.name not in target:
            raise UsageError(f"This model's chat template ignores tools, so it has no native format. {_ADVICE}")
        self._tagged = OPEN in target
        self._thinks = "</think>" in target
        if self.parse(target).calls != (call,):
            raise UsageError(f"target=native knows the Qwen, Hermes and Llama 3 forms, not {target!r}. {_ADVICE}")

    def _render(self, tools: Sequence[Tool], turns: Sequence[Turn], add_generation_prompt: bool) -> str:
        silent = [turn.role == "assistant" and not turn.calls and not turn.content for turn in turns]
        spoken = [
            replace(turn, content=NO_TOOL_FITS) if mute else turn for turn, mute in zip(turns, silent, strict=True)
        ]
        return super()._render(tools, spoken, add_generation_prompt)

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        # Each step is rendered as the last turn, because some templates rewrite earlier turns.
        prompt, whole = self.prompt(tools, turns[:-1]), self._render(tools, turns, add_generation_prompt=False)
        if not whole.startswith(prompt) or self.frame.end not in whole[len(prompt) :]:
            raise TemplateError("the reply does not continue the template's own prompt")
        return whole[len(prompt) :].rpartition(self.frame.end)[0]

    def _split(self, text: str) -> tuple[str, str]:
        if self._thinks and "</think>" in text:
            thought, _, rest = text.partition("</think>")
            return thought.replace("<think>", "").strip(), rest.lstrip()
        return "", text.lstrip()

    def parse(self, text: str) -> Reply:
        thought, body = self._split(text)
        try:
            words, calls = _parse_tagged(body) if self._tagged else _parse_bare(body)
        except (ValueError, RecursionError):
            return Reply(text, None, thought=thought)
        return Reply(text, tuple(calls), words.strip(), thought)

    def words_so_far(self, text: str) -> str:
        body = self._split(text)[1]
        if not self._tagged and (body.startswith(("{", PYTHON_TAG)) or PYTHON_TAG.startswith(body)):
            return ""
        if "<think>".startswith(body[:7]):
            return ""
        words = body.partition(OPEN)[0]
        held = next((size for size in range(len(OPEN), 0, -1) if words.endswith(OPEN[:size])), 0)
        return words[: len(words) - held].strip()

    def grammar(self, tools: Sequence[Tool], constraint: Constraint, token_id: Callable[[str], int | None]) -> str:
        def marker(text: str) -> str:
            return f'"{text}"' if (token := token_id(text)) is None else f"<[{token}]>"

        def text_without(*markers: str) -> str:
            return rules.lexeme(" & ".join([r"/(.|\n)+/", *(rf'~(/(.|\n)*/ "{each}" /(.|\n)*/)' for each in markers)]))

        rules = Rules()
        call = rules.call(tools, constraint, "arguments" if self._tagged else "parameters")
        if not self._tagged:
            options = ([call] if call else []) + ([] if constraint.must_call else [r"/\s*[^\s{](.|\n)*/"])
            return rules.lark(" | ".join(options))
        options = [] if constraint.must_call else [text_without(OPEN)]
        if call:
            rest = rf'"\n" {call} "\n" {marker(CLOSE)}'
            rest += rf' ("\n" {marker(OPEN)} {rest})*' if constraint.parallel else ""
            if constraint.must_call:
                options.append(rf"/\s+/? {marker(OPEN)} {rest}")
            elif token_id(OPEN) is not None:
                options.append(f"{options[0]}? {marker(OPEN)} {rest}")
            else:
                options.append(rules.add(rf'/(.|\n)*/ "{OPEN}"', lazy=True) + " " + rest)
        thinking = ""
        if self._thinks and token_id("</think>") is not None:
            thinking = f"({marker('<think>')}? {text_without(OPEN)}? {marker('</think>')})? "
        return rules.lark(f"{thinking}({' | '.join(options)})")


def _parse_tagged(text: str) -> tuple[str, list[Call]]:
    """Reads each call as JSON rather than up to the closing tag, which a string may quote."""
    words, opened, rest = text.partition(OPEN)
    calls = []
    while opened:
        rest = rest.lstrip()
        value, end = DECODER.raw_decode(rest)
        between, closed, rest = rest[end:].partition(CLOSE)
        if between.strip() or not closed:
            raise ValueError("the call is not closed")
        calls.append(to_call(value))
        more, opened, rest = rest.partition(OPEN)
        words += more
    return words, calls


def _parse_bare(text: str) -> tuple[str, list[Call]]:
    if not text.startswith(("{", PYTHON_TAG)):
        return text, []
    rest, calls = text.removeprefix(PYTHON_TAG).lstrip(), []
    while rest:
        value, end = DECODER.raw_decode(rest)
        calls.append(to_call(value, "parameters" if isinstance(value, dict) and "parameters" in value else "arguments"))
        rest = re.sub(r"^[\s;]+", "", rest[end:])
    return "", calls
