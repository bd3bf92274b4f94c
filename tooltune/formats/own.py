"""What our own formats share: the conversation becomes plain messages, which any model's template takes.

Training builds those messages here. The exported template builds the same ones in conversation.jinja.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence

from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.formats.base import Format, Frame
from tooltune.formats.template import jinja_source, literal, render
from tooltune.trace import Call, Json, Tool, Trace, Turn

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


class OwnFormat(Format):
    # What stands before a tool's result, after it, and between two results.
    result_open = ""
    result_close = ""
    result_gap = "\n\n"

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._excess, self._lead = self._answer_place()
        self.chat_template = self._exported()

    @abstractmethod
    def _system(self, system: str, tools: Sequence[Tool]) -> str:
        """The first message, from the user's system prompt and the tools."""

    @abstractmethod
    def _macros(self) -> str:
        """Jinja that defines `tt_system` and `tt_target`."""

    def messages(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> list[Json]:
        """The conversation as plain system, user and assistant text."""
        led = bool(turns) and turns[0].role == "system"
        opening = self._system(turns[0].content if led else "", tools)
        groups = [("system" if self.frame.system_role else "user", [opening])] if opening else []
        previous = ""
        for turn in turns[1:] if led else turns:
            if turn.role == "assistant":
                groups.append(("assistant", [self.target(tools, [turn])]))
            elif groups and groups[-1][0] == "user":
                gap = self.result_gap if turn.role == previous == "tool" else "\n\n"
                groups[-1][1].append(gap + self._said(turn))
            else:
                groups.append(("user", [self._said(turn)]))
            previous = turn.role
        return [{"role": role, "content": "".join(parts)} for role, parts in groups]

    def prompt(self, tools: Sequence[Tool], turns: Sequence[Turn]) -> str:
        framed = self._framed(self.messages(tools, turns), add_generation_prompt=True)
        return framed.removesuffix(self._excess) + self._lead

    def rows(self, trace: Trace) -> list[Json]:
        """Prompt and completion rows that stock TRL trains on."""
        messages = self.messages(trace.tools, trace.turns)
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [index for index, turn in enumerate(trace.turns) if turn.role == "assistant"]
        return [
            {"id": f"{trace.id}#{turn}", "prompt": messages[:place], "completion": [messages[place]]}
            for turn, place in zip(turns, places, strict=True)
            if trace.turns[turn].is_target
        ]

    def _said(self, turn: Turn) -> str:
        text = self.escaper.prose(turn.content)
        return self.result_open + text + self.result_close if turn.role == "tool" else text

    def _call_json(self, call: Call, tools: Sequence[Tool]) -> str:
        return self.escaper.json(json.dumps(self.arranged(call, tools).to_json(), ensure_ascii=False))

    def _framed(self, messages: list[Json], add_generation_prompt: bool) -> str:
        return render(
            self.frame.template,
            messages=messages,
            tools=None,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=False,
            tt={"bos": self.frame.bos},
            **self.frame.tokens,
        )

    def _answer_place(self) -> tuple[str, str]:
        """What to take off the template's prompt, and what to add, to reach the place of a final answer."""
        question = {"role": "user", "content": "probe_user"}
        answer = {"role": "assistant", "content": "probe_assistant"}
        try:
            prompt = self._framed([question], add_generation_prompt=True)
            before, found, _ = self._framed([question, answer], False).partition(answer["content"])
        except TemplateError as error:
            raise UsageError(
                f"This model's chat template cannot render a plain conversation ({error}). Choose another model."
            ) from error
        if not found or question["content"] not in prompt:
            raise UsageError("This model's chat template leaves out messages of plain text. Choose a text model.")
        if before.startswith(prompt):
            # A space belongs to the token after it.
            return "", before.removeprefix(prompt).rstrip(" ")
        opened = _OPEN_THOUGHT.search(prompt)
        if opened and before.startswith(prompt[: opened.start()]):
            return opened[0], before[opened.start() :]
        return "", ""

    def _settings(self) -> Json:
        escaper = self.escaper
        return super()._settings() | {
            "system_role": self.frame.system_role,
            "bos": self.frame.bos,
            "markers": [[marker, escaper.prose(marker), escaper.json(marker)] for marker in escaper.markers],
            "result_open": self.result_open,
            "result_close": self.result_close,
            "result_gap": self.result_gap,
        }

    def _exported(self) -> str:
        ours = self._preamble() + jinja_source("common") + self._macros() + jinja_source("conversation")
        theirs = self.frame.template.removesuffix("\n")
        if self._excess:
            cut = f"tt_text[:-{len(self._excess)}] if tt_text.endswith({literal(self._excess)}) else tt_text"
            theirs = f"{{%- set tt_text -%}}{theirs}{{{{ '' }}}}{{%- endset -%}}{{{{- {cut} -}}}}"
        if self._lead:
            theirs += f"{{{{ {literal(self._lead)} if add_generation_prompt else '' }}}}"
        return ours + theirs
