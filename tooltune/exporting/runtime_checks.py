"""Tries a GGUF in each runtime that is installed, against what the adapter saw and did."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tooltune.exporting import runtimes
from tooltune.exporting.comparison import Agreement, ReferenceStep, first_difference, means_the_same
from tooltune.exporting.runtimes import Runtime, RuntimeFailure
from tooltune.formats import ArrayFormat, Format, NativeFormat
from tooltune.formats.base import DECODER
from tooltune.formats.families import FUNCTION_GEMMA
from tooltune.formats.native import call_id, spoken
from tooltune.inference.request import Policy, Request
from tooltune.trace import Call, Json, Reply, Tool, Turn, to_messages
from tooltune.utils.progress import shown

log = logging.getLogger(__name__)

Starter = Callable[[Path, int], AbstractContextManager[Runtime]]
RUNTIMES: dict[type[Runtime], Starter] = {runtimes.LlamaCpp: runtimes.llama_cpp, runtimes.Ollama: runtimes.ollama}
THINKING_OFF = {"reasoning_effort": "none"}


@dataclass
class RuntimeCheck:
    """What was found in one runtime."""

    name: str
    installed: bool = True
    # Why it cannot run the model.
    failure: str = ""
    # Whether it gives training's prompt only to a request with `THINKING_OFF`.
    needs_thinking_off: bool = False
    agreement: Agreement = field(default_factory=Agreement)

    @property
    def ran(self) -> bool:
        return self.installed and not self.failure

    def lines(self) -> list[str]:
        """For the user: what was checked, and what could not be."""
        if not self.installed:
            return [f"{self.name}: not checked, because it is not installed."]
        if self.failure:
            return [f"{self.name}: FAILED to run this model: {self.failure}"]
        exactly = "text and number of tokens" if self.name == runtimes.Ollama.name else "tokens"
        found = self.agreement
        return [
            f"{self.name}: it starts. {found.same_prompts} of {found.steps} prompts have the {exactly} of training, "
            f"and {found.calls_summary}.",
            *(f"  {line}" for line in [*filter(None, [self.condition]), *found.differences()]),
        ]

    @property
    def condition(self) -> str:
        """What a client must do to get the results of this check."""
        if not self.needs_thinking_off:
            return ""
        return (
            f"{self.name} uses a template of its own for this model, which turns thinking on. "
            'Send "reasoning_effort": "none" with every request, or "think": false to /api/chat, as this check did.'
        )


class RuntimePolicy:
    """Asks a runtime as a plain client of its chat completions does."""

    def __init__(self, runtime: Runtime, fmt: Format) -> None:
        self._runtime = runtime
        self._fmt = fmt

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        return enumerate(map(self.reply, requests))

    def reply(self, request: Request) -> Reply:
        body = chat_request(self._fmt, request.tools, request.turns)
        try:
            completion = self._runtime.chat({**body, "temperature": 0, "max_tokens": request.sampling.max_new_tokens})
        except RuntimeFailure as failure:
            return Reply(f"the request is refused: {failure}", None, status="failed")
        choice = completion["choices"][0]
        reply = _reply_in(choice["message"], self._fmt)
        return replace(reply, status="cut_off") if choice.get("finish_reason") == "length" else reply


def check_runtimes(
    folder: Path,
    fmt: Format,
    references: Sequence[ReferenceStep],
    context: int,
    then: Callable[[str, Policy], None] = lambda name, policy: None,
) -> list[RuntimeCheck]:
    """One check for each runtime, installed or not. `then` is given each that starts, while it still runs."""
    checks = []
    for kind, start in RUNTIMES.items():
        check = RuntimeCheck(kind.name, installed=kind.program() is not None)
        checks.append(check)
        if not check.installed:
            continue
        log.info("Checking the GGUF in %s.", kind.name)
        try:
            with start(folder, context) as runtime:
                if isinstance(runtime, runtimes.Ollama) and references:
                    check.needs_thinking_off = _turns_thinking_off(runtime, fmt, references[0])
                policy = RuntimePolicy(runtime, fmt)
                for reference in shown(references, kind.name, "steps", len(references)):
                    check.agreement.add_prompt(*_prompt_difference(runtime, fmt, reference))
                    if reference.is_comparable:
                        check.agreement.add_reply(reference.reply, policy.reply(reference.request))
                _require_readable_calls(fmt, check.agreement)
                then(kind.name, policy)
        except RuntimeFailure as failure:
            check.failure = str(failure)
    return checks


def _require_readable_calls(fmt: Format, found: Agreement) -> None:
    """llama.cpp b9222 works out a parser from the template, and gets FunctionGemma's wrong. Ollama has its own."""
    if isinstance(fmt, NativeFormat) and fmt.family is FUNCTION_GEMMA and found.calling and not found.same_calling:
        raise RuntimeFailure(
            "it does not read FunctionGemma's form of call. For this runtime, train with target=hermes"
        )


def _turns_thinking_off(runtime: Runtime, fmt: Format, reference: ReferenceStep) -> bool:
    """Does so if only that gives the right prompt. For Gemma 4, Ollama ignores the Modelfile's template."""
    if not _prompt_difference(runtime, fmt, reference)[1]:
        return False
    runtime.request_fields = THINKING_OFF
    if _prompt_difference(runtime, fmt, reference)[1]:
        runtime.request_fields = {}
    return bool(runtime.request_fields)


def _prompt_difference(runtime: Runtime, fmt: Format, reference: ReferenceStep) -> tuple[str, bool]:
    """How the runtime's prompt differs from training's, and whether that changes its meaning."""
    request = chat_request(fmt, reference.request.tools, reference.request.turns)
    bos = fmt.frame.tokens.get("bos_token", "")
    trained = fmt.prompt(reference.request.tools, reference.request.turns).removeprefix(bos)
    try:
        rendered = runtime.prompt(request).removeprefix(bos)
        if rendered == trained:
            has_same_tokens = runtime.tokenises_as(request, reference.ids)
            return "" if has_same_tokens else "the text is the same, but not its tokens.", False
    except RuntimeFailure as failure:
        return f"the request is refused: {failure}", True
    return first_difference(trained, rendered), not means_the_same(trained, rendered, fmt.frame.control)


def _reply_in(message: Json, fmt: Format) -> Reply:
    """What a client finds in a runtime's message. The calls of json and hybrid are in its text."""
    text = message.get("content") or ""
    functions = [call["function"] for call in message.get("tool_calls") or []]
    if isinstance(fmt, ArrayFormat) and not functions:
        return fmt.parse(text)
    try:
        calls = tuple(Call(function["name"], DECODER.decode(function["arguments"])) for function in functions)
    except ValueError:
        return Reply(text, None)
    thought = message.get("reasoning_content") or message.get("reasoning") or ""
    return Reply(text, calls, text.strip(), thought.strip())


def chat_request(fmt: Format, tools: Sequence[Tool], turns: Sequence[Turn]) -> Json:
    """What a client sends that has kept the model's earlier replies as they were written."""
    written = [replace(turn, calls=tuple(fmt.arranged(call, tools) for call in turn.calls), weight=1) for turn in turns]
    messages = to_messages(written if isinstance(fmt, ArrayFormat) else [spoken(turn) for turn in written])
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = call_id(call["id"])
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if "tool_call_id" in message:
            message["tool_call_id"] = call_id(message["tool_call_id"])
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]  # Ollama's name for it.
    return {"messages": messages} | ({"tools": [tool.as_written() for tool in tools]} if tools else {})
