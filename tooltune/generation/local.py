"""Replies from a model in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.formats.template import PLAIN_TEMPLATE
from tooltune.generation.decoding import Row, decode
from tooltune.generation.guided import Chooser
from tooltune.generation.models import LoadedModel, context_length
from tooltune.generation.request import Request
from tooltune.trace import Reply

# A reply that can no longer parse is ended here, with enough of it kept to show what went wrong.
_HOPELESS_TOKENS = 32
# An untrained base model does not write its end token. It goes on to the next turn of the plain template.
_NEXT_TURN = "\n### "


def sampler(temperature: float, top_p: float = 1.0, seed: int | None = None) -> Chooser:
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed % 2**63)

    def sample(logits: torch.Tensor, _best: int) -> int:
        chances, tokens = (logits / temperature).softmax(-1).cpu(), torch.arange(len(logits))
        if top_p < 1:
            chances, tokens = chances.sort(descending=True)
            chances[1:][chances.cumsum(0)[:-1] >= top_p] = 0
        totals = chances.cumsum(0)
        return int(tokens[torch.searchsorted(totals, (1 - torch.rand(1, generator=generator)) * totals[-1])])

    return sample


class LocalGenerator:
    def __init__(self, loaded: LoadedModel, max_new_tokens: int = 512, batch_size: int = 32) -> None:
        self.loaded, self._limit, self._batch_size = loaded, max_new_tokens, batch_size
        self._plain = loaded.fmt.frame.template == PLAIN_TEMPLATE

    def row(self, request: Request, limit: int | None = None, sample: Chooser | None = None) -> Row:
        loaded = self.loaded
        try:
            prompt = loaded.encode(loaded.fmt.prompt(request.shown + request.tools, request.turns))
        except TemplateError as error:
            raise UsageError(f"The model's chat template refuses this conversation: {error}") from error
        context = context_length(loaded.model.config)
        if len(prompt) >= context:
            raise UsageError(
                f"The prompt has {len(prompt)} tokens, and the model's context holds {context}. Shorten it."
            )
        choose = loaded.guide.chooser(request.tools, request.constraint, sample) if request.constraint else sample
        return Row(prompt, min(limit or self._limit, context - len(prompt)), choose)

    def reply(self, row: Row) -> Reply:
        if row.status == "failed":
            return Reply(row.error, None, status="failed")
        text = self.loaded.decode(row.new)
        reply = self.loaded.fmt.parse(text.partition(_NEXT_TURN)[0] if self._plain else text)
        return reply if row.status == "ok" else replace(reply, status="cut_off")

    def _enough(self, new: list[int]) -> bool:
        if self._plain and _NEXT_TURN in self.loaded.decode(new[-len(_NEXT_TURN) :]):
            return True
        return len(new) == _HOPELESS_TOKENS and self.loaded.fmt.hopeless(self.loaded.decode(new))

    def run(self, rows: Sequence[Row]) -> Iterator[Row]:
        return decode(self.loaded.model, rows, self.loaded.stops, self._batch_size)

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        places: dict[Row, int] = {}
        for index, request in enumerate(requests):
            try:
                row = self.row(request)
            except UsageError as error:
                yield index, Reply(str(error), None, status="failed")
                continue
            row.enough = self._enough
            places[row] = index
        for row in self.run(list(places)):
            if row.status:
                yield places[row], self.reply(row)
