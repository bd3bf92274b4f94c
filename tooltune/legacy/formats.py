"""The first edition of the formats, which its adapters and stopped runs keep.

Each renders one Jinja template, on schemas in normal form. array.jinja, escape.jinja and native.jinja never change.
llama.cpp cannot run them, so a GGUF gets an equivalent from listing.jinja and normal_form.jinja.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.utils import Namespace

from tooltune.formats import make_format
from tooltune.formats.array import ArrayFormat
from tooltune.formats.base import Format, Frame
from tooltune.formats.native import NativeFormat, spoken
from tooltune.formats.template import compiled, jinja_source, render, settings_source
from tooltune.trace import Json, Tool, Turn, to_messages

_TO_MESSAGES = (
    "{%- set tt_out = namespace(value=none) -%}{{- tt_messages(messages, tools, tt_out) -}}"
    "{%- set messages = tt_out.value -%}"
)


def format_in_edition(name: str, trigger: str, frame: Frame) -> Format:
    """As `make_format`, for a frame that may be a stored one."""
    if frame.edition > 1 or name == "hermes":
        return make_format(name, trigger, frame)
    return (
        FirstNativeFormat(frame) if name == "native" else FirstArrayFormat(frame, trigger if name == "hybrid" else "")
    )


def _own_source(*names: str) -> str:
    return jinja_source(*names, folder=Path(__file__).parent)


def _first_macros(fmt: Format, name: str) -> str:
    settings = {
        "trigger": fmt.trigger,
        "system_role": fmt.frame.system_role,
        "bos": fmt.frame.bos,
        "control": fmt.frame.control,
        "codes": {token[0]: f"{ord(token[0]):04x}" for token in fmt.frame.control},
    }
    date = "{%- set date_string = date_string | default('26 Jul 2024') -%}"
    return settings_source(settings) + _own_source("escape", name) + date


def _rendered(fmt: Format, tools: Sequence[Tool], turns: Sequence[Turn], add_generation_prompt: bool) -> str:
    return render(
        fmt.chat_template,
        messages=to_messages(turns),
        tools=[tool.to_json() for tool in tools] or None,
        add_generation_prompt=add_generation_prompt,
        **fmt.frame.tokens,
    )


class FirstArrayFormat(ArrayFormat):
    def __init__(self, frame: Frame, trigger: str = "") -> None:
        super().__init__(frame, trigger)
        plain = "{%- set tools = none -%}{%- set enable_thinking = false -%}"
        self.chat_template = _first_macros(self, "array") + _TO_MESSAGES + plain + frame.template

    @cached_property
    def _first_source(self) -> str:
        return _first_macros(self, "array")

    @property
    def _module(self) -> Any:
        return compiled(self._first_source).module

    def prompt(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        return _rendered(self, tools, turns, add_generation_prompt=True)

    def messages(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> list[Json]:
        out = Namespace()
        self._module.tt_messages(to_messages(turns), [tool.to_json() for tool in tools], out)
        return out.value

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        return self._module.tt_target(to_messages(turns[-1:])[0], [tool.to_json() for tool in tools])

    def shown(self, tool: Tool) -> Tool:
        return replace(tool, written=None)

    def _answer_place(self) -> tuple[str, str]:
        return "", ""

    def _macros(self) -> str:
        return _own_source("listing") + jinja_source("array")

    def _reshaping(self) -> str:
        return _own_source("normal_form") + jinja_source("reshape")


class FirstNativeFormat(NativeFormat):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.chat_template = (
            _first_macros(self, "native")
            + _TO_MESSAGES
            + "{{- tt_arrange(tools or none, none, tt_out) -}}"
            + "{%- set tools = tt_out.value -%}{%- filter replace('\\ufdd0', '\\\\u') -%}"
            + frame.template.removesuffix("\n")
            + "{% endfilter %}"
        )

    def prompt(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        return self._spoken(tools, turns, add_generation_prompt=True)

    def target(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        prompt = self.prompt(tools, turns[:-1])
        whole = self._spoken(tools, turns, add_generation_prompt=False)
        if not whole.startswith(prompt) or self.frame.end not in whole[len(prompt) :]:
            raise TemplateError("the reply does not continue the template's own prompt")
        return whole[len(prompt) :].rpartition(self.frame.end)[0]

    def _spoken(self, tools: Sequence[Tool], turns: Sequence[Turn], add_generation_prompt: bool) -> str:
        return _rendered(self, tools, [spoken(turn) for turn in turns], add_generation_prompt)

    def shown(self, tool: Tool) -> Tool:
        return replace(tool, written=None)

    def _reshaping(self) -> str:
        return _own_source("normal_form") + jinja_source("reshape")
