"""Step 5: decoding that stops at the arrow, runs the tool and goes on."""

import re
from collections.abc import Iterator, Sequence

import torch

from tooltune.config import ToolformerConfig
from tooltune.generation.decoding import Row, decode
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Request
from tooltune.toolformer.tools import MAX_RESULT, TextTool
from tooltune.toolformer.wire import Wire
from tooltune.trace import Call, Reply

_CALL = re.compile(r"\s*(\w+)\((.*)\)\s*", re.DOTALL)


class Caller:
    """Chooses one row's tokens. Only an opener that it wrote itself starts a call; the prompt is never parsed."""

    def __init__(self, wire: Wire, tools: Sequence[TextTool], config: ToolformerConfig, max_calls: int) -> None:
        self._wire, self._tools, self._config, self._left = wire, {tool.name: tool for tool in tools}, config, max_calls
        self._forced: list[int] = []
        self._inside: list[int] | None = None
        self.calls: list[Call] = []
        self.words = 0

    def __call__(self, logits: torch.Tensor, best: int) -> int:
        opener = self._wire.opening[0]
        if self._forced:
            return self._forced.pop(0)
        if self._inside is not None:
            self._within_call(best)
            return best
        if self._left and int((logits > logits[opener]).sum()) < self._config.top_k:
            self._left, self._inside, self._forced = self._left - 1, [], self._wire.opening[1:]
            return opener
        self.words += 1
        return int(logits.topk(2).indices[1]) if best == opener else best

    def _within_call(self, token: int) -> None:
        assert self._inside is not None
        self._inside.append(token)
        wire, text = self._wire, self._wire.decode(self._inside)
        call, arrow, _ = text.partition(wire.arrow)
        if arrow:
            self._inside, self._forced = None, wire.encode(f" {self._result(call)}{wire.closer}")
        elif wire.closer in text:
            self._inside = None
        elif len(self._inside) > self._config.max_call_tokens + 8:
            self._inside, self._forced = None, wire.encode(wire.closer)

    def _result(self, text: str) -> str:
        if not (match := _CALL.fullmatch(text)) or match[1] not in self._tools:
            return ""
        self.calls.append(Call(match[1], {"input": match[2]}))
        return (self._tools[match[1]].run(match[2]) or "").replace(self._wire.closer, " ")


class TextGenerator:
    """Continues each request's one turn as plain text, for at most `words` tokens outside calls."""

    def __init__(
        self,
        loaded: LoadedModel,
        tools: Sequence[TextTool],
        config: ToolformerConfig,
        max_calls: int,
        words: int,
        batch_size: int = 32,
    ) -> None:
        self._loaded, self._wire = loaded, Wire(loaded.tokenizer, config.markers)
        self._tools, self._config, self._max_calls = tools, config, max_calls
        self._words, self._batch_size = words, batch_size

    def _row(self, request: Request) -> tuple[Row, Caller]:
        caller = Caller(self._wire, self._tools, self._config, self._max_calls)
        limit = self._words + self._max_calls * (self._config.max_call_tokens + MAX_RESULT + 32) + 1
        prompt = self._wire.start + self._wire.encode(request.turns[-1].content)
        return Row(prompt, limit, caller, lambda _: caller.words >= self._words), caller

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        rows = {row: (index, caller) for index, (row, caller) in enumerate(map(self._row, requests))}
        for row in decode(self._loaded.model, list(rows), self._loaded.stops, self._batch_size):
            if row.status:
                yield rows[row][0], Reply(self._wire.decode(row.new), tuple(rows[row][1].calls))
