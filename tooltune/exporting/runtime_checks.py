"""Tries a GGUF in each runtime that is installed, against what the adapter saw and did."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from tooltune.exporting import runtimes
from tooltune.exporting.runtimes import Runtime, RuntimeFailure
from tooltune.files import dumps
from tooltune.formats import ArrayFormat, Format
from tooltune.formats.base import DECODER
from tooltune.formats.native import call_id, spoken
from tooltune.generation.local import LocalPolicy
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Request
from tooltune.trace import Call, Json, Reply, Tool, Turn, to_messages

Starter = Callable[[Path, int], AbstractContextManager[Runtime]]
RUNTIMES: dict[type[Runtime], Starter] = {runtimes.LlamaCpp: runtimes.llama_cpp, runtimes.Ollama: runtimes.ollama}


@dataclass(frozen=True)
class Reference:
    """One step, with the tokens that training gives it and the adapter's reply."""

    request: Request
    ids: list[int]
    reply: Reply

    @property
    def is_comparable(self) -> bool:
        """A runtime may mend or refuse a broken reply, so only whole ones are compared."""
        return self.reply.status == "ok" and self.reply.calls is not None


@dataclass
class RuntimeCheck:
    """What was found in one runtime."""

    name: str
    installed: bool = True
    # Why it did not start.
    failure: str = ""
    steps: int = 0
    same_prompts: int = 0
    compared: int = 0
    same_calls: int = 0
    prompt_difference: str = ""
    call_difference: str = ""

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
        lines = [
            f"{self.name}: it starts. {self.same_prompts} of {self.steps} prompts have the {exactly} of training, "
            f"and {self.same_calls} of {self.compared} replies have the adapter's calls."
        ]
        if self.compared < self.steps:
            lines.append(f"  Not compared: {self.steps - self.compared} steps where the adapter's reply is broken.")
        if self.prompt_difference:
            lines.append(f"  A prompt DIFFERS: {self.prompt_difference}")
        if self.call_difference:
            lines.append(f"  A reply differs: {self.call_difference}")
        return lines


def references(loaded: LoadedModel, steps: Sequence[Request]) -> list[Reference]:
    """Asks the adapter."""
    replies = dict(LocalPolicy(loaded).replies(steps))
    prompts = [loaded.encode(loaded.fmt.prompt(step.tools, step.turns)) for step in steps]
    return [Reference(step, prompts[index], replies[index]) for index, step in enumerate(steps)]


def check_runtimes(folder: Path, fmt: Format, references: Sequence[Reference], context: int) -> list[RuntimeCheck]:
    """One check for each runtime, installed or not."""
    checks = []
    for kind, start in RUNTIMES.items():
        check = RuntimeCheck(kind.name, installed=kind.program() is not None)
        if check.installed:
            try:
                with start(folder, context) as runtime:
                    for reference in references:
                        _check_step(runtime, fmt, reference, check)
            except RuntimeFailure as failure:
                check.failure = str(failure)
        checks.append(check)
    return checks


def _check_step(runtime: Runtime, fmt: Format, reference: Reference, check: RuntimeCheck) -> None:
    request = chat_request(fmt, reference.request.tools, reference.request.turns)
    difference = _prompt_difference(runtime, fmt, reference, request)
    check.steps += 1
    check.same_prompts += not difference
    check.prompt_difference = check.prompt_difference or difference
    if not reference.is_comparable:
        return
    difference = _call_difference(runtime, fmt, reference, request)
    check.compared += 1
    check.same_calls += not difference
    check.call_difference = check.call_difference or difference


def _prompt_difference(runtime: Runtime, fmt: Format, reference: Reference, request: Json) -> str:
    bos = fmt.frame.tokens.get("bos_token", "")
    trained = fmt.prompt(reference.request.tools, reference.request.turns).removeprefix(bos)
    try:
        rendered = runtime.prompt(request).removeprefix(bos)
        if rendered == trained:
            return "" if runtime.tokenises_as(request, reference.ids) else "the text is the same, but not its tokens."
    except RuntimeFailure as failure:
        return f"the request is refused: {failure}"
    start = max(0, len(os.path.commonprefix([rendered, trained])) - 20)
    return f"training has {trained[start : start + 70]!r} where it has {rendered[start : start + 70]!r}."


def _call_difference(runtime: Runtime, fmt: Format, reference: Reference, request: Json) -> str:
    limit = reference.request.sampling.max_new_tokens
    try:
        message = runtime.chat({**request, "temperature": 0, "max_tokens": limit})["choices"][0]["message"]
    except RuntimeFailure as failure:
        return f"the request is refused: {failure}"
    found = calls_in(message, fmt)
    if found == reference.reply.calls:
        return ""
    written = repr(message.get("content")) if found is None else _shown(found)
    return f"the adapter gives {_shown(reference.reply.calls or ())[:150]}, and it gives {written[:150]}."


def _shown(calls: Sequence[Call]) -> str:
    return dumps([call.to_json() for call in calls])


def calls_in(message: Json, fmt: Format) -> tuple[Call, ...] | None:
    """The calls that a client finds in a runtime's reply. Those of json and hybrid are in its text."""
    functions = [call["function"] for call in message.get("tool_calls") or []]
    if isinstance(fmt, ArrayFormat) and not functions:
        return fmt.parse(message.get("content") or "").calls
    try:
        return tuple(Call(function["name"], DECODER.decode(function["arguments"])) for function in functions)
    except ValueError:
        return None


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
