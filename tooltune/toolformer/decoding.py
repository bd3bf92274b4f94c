"""Stage 5: decoding that stops at the arrow, runs the tool and goes on."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tooltune.inference.batch import Row
from tooltune.inference.decoding import decode
from tooltune.inference.local import LocalSource
from tooltune.inference.model_setup import for_inference
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Policy, Request
from tooltune.toolformer.tools import MAX_RESULT, TextTool
from tooltune.toolformer.wire import Wire
from tooltune.trace import Call, Reply

_CALL = re.compile(r"\s*(\w+)\((.*)\)\s*", re.DOTALL)


@dataclass(frozen=True)
class CallRules:
    """A call opens wherever its opener is among the `top_k` likeliest tokens, up to `max_calls` times."""

    tools: Sequence[TextTool]
    max_calls: int
    top_k: int
    max_call_tokens: int


class Caller:
    """Chooses one row's tokens. Only an opener that it wrote itself starts a call; the prompt is never parsed."""

    def __init__(self, wire: Wire, rules: CallRules) -> None:
        self._wire = wire
        self._rules = rules
        self._tools = {tool.name: tool for tool in rules.tools}
        self._calls_left = rules.max_calls
        # Tokens that come next whatever the model says: the rest of an opener, or a result.
        self._forced: list[int] = []
        # The tokens of the call that is open, if one is.
        self._inside: list[int] | None = None
        self.calls: list[Call] = []
        self.tokens_outside_calls = 0

    def __call__(self, logits: torch.Tensor, best: int) -> int:
        if self._forced:
            return self._forced.pop(0)
        if self._inside is not None:
            self._inside.append(best)
            self._close_if_whole(self._inside)
            return best
        opener = self._wire.opening[0]
        if self._calls_left and int((logits > logits[opener]).sum()) < self._rules.top_k:
            self._calls_left -= 1
            self._inside = []
            self._forced = self._wire.opening[1:]
            return opener
        self.tokens_outside_calls += 1
        return int(logits.topk(2).indices[1]) if best == opener else best

    def _close_if_whole(self, tokens: list[int]) -> None:
        wire = self._wire
        text = wire.decode(tokens)
        call, arrow, _ = text.partition(wire.arrow)
        if arrow:
            self._close(f" {self._result(call)}{wire.closer}")
        elif wire.closer in text:
            self._close("")
        elif len(tokens) > self._rules.max_call_tokens + 8:  # The tool's name and the arrow take a few.
            self._close(wire.closer)

    def _close(self, ending: str) -> None:
        self._inside = None
        self._forced = self._wire.encode(ending)

    def _result(self, text: str) -> str:
        match = _CALL.fullmatch(text)
        if not match or match[1] not in self._tools:
            return ""
        name, argument = match.groups()
        self.calls.append(Call(name, {"input": argument}))
        result = self._tools[name].run(argument) or ""
        return result.replace(self._wire.closer, " ")


class TextPolicy:
    """Continues each request's last turn as plain text. Only tokens outside calls count against its limit."""

    def __init__(self, loaded: LoadedModel, wire: Wire, rules: CallRules, batch_size: int | None) -> None:
        self._loaded = loaded
        self._wire = wire
        self._rules = rules
        self._batch_size = batch_size

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        callers = [Caller(self._wire, self._rules) for _ in requests]
        places = {self._row(request, callers[index]): index for index, request in enumerate(requests)}
        for row in decode(self._loaded.model, list(places), self._loaded.stops, self._batch_size):
            if row.status:
                index = places[row]
                yield index, Reply(self._wire.decode(row.new), tuple(callers[index].calls))

    def _row(self, request: Request, caller: Caller) -> Row:
        wanted = request.sampling.max_new_tokens
        room_for_calls = self._rules.max_calls * (self._rules.max_call_tokens + MAX_RESULT + 32)
        prompt = self._wire.start + self._wire.encode(request.turns[-1].content)
        return Row(prompt, wanted + room_for_calls + 1, caller, enough=lambda _: caller.tokens_outside_calls >= wanted)


@dataclass(frozen=True)
class TextSource:
    """Opens a local model as a `TextPolicy`."""

    model: LocalSource
    markers: list[str]
    rules: CallRules
    batch_size: int | None
    collective = False

    @contextmanager
    def open(self) -> Iterator[Policy]:
        loaded = self.model.loaded()
        with for_inference(loaded.model):
            yield TextPolicy(loaded, Wire(loaded.tokenizer, self.markers), self.rules, self.batch_size)
