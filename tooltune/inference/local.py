"""Replies from a model in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.batch import Row
from tooltune.inference.decoding import decode
from tooltune.inference.guided import Chooser
from tooltune.inference.model_setup import for_inference
from tooltune.inference.models import LoadedModel, context_length
from tooltune.inference.prefix_cache import PrefixCache, can_keep_prefixes
from tooltune.inference.request import Policy, Request
from tooltune.trace import Reply

# A reply that can no longer parse is ended here, with enough of it kept to show what went wrong.
_HOPELESS_TOKENS = 32


class PastTheContext(UsageError):
    """A prompt leaves the model no room to reply."""


def sampler(temperature: float, top_p: float = 1.0, seed: int | None = None) -> Chooser:
    """Draws one row's tokens from a generator of its own, so that other rows in the batch do not change them."""
    generator = torch.Generator()
    if seed is None:
        generator.seed()
    else:
        generator.manual_seed(seed % 2**63)

    def sample(logits: torch.Tensor, _best: int) -> int:
        chances = (logits / temperature).softmax(-1).cpu()
        tokens = torch.arange(len(logits))
        if top_p < 1:
            chances, tokens = chances.sort(descending=True)
            chances[1:][chances.cumsum(0)[:-1] >= top_p] = 0
        totals = chances.cumsum(0)
        point = (1 - torch.rand(1, generator=generator)) * totals[-1]
        return int(tokens[torch.searchsorted(totals, point)])

    return sample


class LocalPolicy:
    """`replies` does it all. A caller that streams uses its three parts: `row`, `run` and `reply`."""

    def __init__(self, loaded: LoadedModel, batch_size: int | None = None) -> None:
        self.loaded = loaded
        self._batch_size = batch_size
        self._prefixes = PrefixCache() if can_keep_prefixes(loaded.model.config) else None

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        places: dict[Row, int] = {}
        for index, request in enumerate(requests):
            try:
                row = self.row(request)
            except UsageError as error:
                yield index, Reply(str(error), None, status="failed", too_long=isinstance(error, PastTheContext))
                continue
            row.enough = self._has_enough
            places[row] = index
        going_on: dict[Row, Row] = {}
        for row in self.run(list(places)):
            if row.status:
                index = places[row]
                if rest := self._after_closing_thought(row, requests[index]):
                    going_on[rest] = row
                else:
                    yield index, self.reply(row, requests[index])
        for rest in self.run(list(going_on)) if going_on else ():
            if rest.status:
                row = going_on[rest]
                whole = replace(rest, prompt=row.prompt, new=rest.text[len(row.prompt) :])
                yield places[row], self.reply(whole, requests[places[row]])

    def _after_closing_thought(self, row: Row, request: Request) -> Row | None:
        """The row that goes on from one that was cut off in thought. A long thought is not a wrong answer."""
        if row.status != "cut_off" or not request.sampling.closes_thought:
            return None
        closing = self.loaded.encode(self.loaded.fmt.thought_closing(self.loaded.decode(row.new)))
        limit = min(row.limit, context_length(self.loaded.model.config) - row.length - len(closing))
        if not closing or limit < 1:
            return None
        return Row(row.text + closing, limit, self._chooser(request), row.enough, row.may_continue)

    def row(self, request: Request) -> Row:
        """The request as tokens to continue. Raises `UsageError` if this model cannot take it."""
        loaded = self.loaded
        try:
            prompt = loaded.encode(loaded.fmt.prompt(request.listed_tools, request.turns))
        except TemplateError as error:
            raise UsageError(f"The model's chat template refuses this conversation: {error}") from error
        context = context_length(loaded.model.config)
        if len(prompt) >= context:
            raise PastTheContext(
                f"The prompt has {len(prompt)} tokens, and the model's context holds {context}. Shorten it."
            )
        limit = min(request.sampling.max_new_tokens, context - len(prompt))
        return Row(prompt, limit, self._chooser(request), may_continue=request.may_continue)

    def run(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Yields a row each time that it grows. Its status is set the last time."""
        return decode(self.loaded.model, rows, self.loaded.stops, self._batch_size, self._prefixes)

    def reply(self, row: Row, request: Request) -> Reply:
        """What a finished row says. Some formats need the tools to tell a number from a string."""
        if row.status == "failed":
            return Reply(row.error, None, status="failed")
        text = self.loaded.decode(row.new)
        for stop in self.loaded.fmt.stop_texts:
            text = text.partition(stop)[0]
        reply = self.loaded.fmt.parse(text, request.listed_tools)
        reply = replace(reply, prompt_tokens=len(row.prompt), new_tokens=len(row.new))
        return reply if row.status == "ok" else replace(reply, status="cut_off")

    def _chooser(self, request: Request) -> Chooser | None:
        """None is greedy and unguided."""
        sampling = request.sampling
        sample = sampler(sampling.temperature, sampling.top_p, sampling.seed) if sampling.temperature > 0 else None
        if request.constraint:
            return self.loaded.guide.chooser(request.tools, request.constraint, sample)
        return sample

    def reached_stop_text(self, new: list[int]) -> bool:
        """Whether these tokens of a reply end on one of the format's stop texts."""
        # A text has no more tokens than characters, so only so many need decoding.
        return any(stop in self.loaded.decode(new[-len(stop) :]) for stop in self.loaded.fmt.stop_texts)

    def _has_enough(self, new: list[int]) -> bool:
        if self.reached_stop_text(new):
            return True
        return len(new) == _HOPELESS_TOKENS and self.loaded.fmt.hopeless(self.loaded.decode(new))


class LocalSource:
    """A local model to open as a policy. One that is not yet in memory is loaded on first use, and then kept."""

    collective = False

    def __init__(
        self, model: ModelSpec | LoadedModel, batch_size: int | None, device: torch.device | None = None
    ) -> None:
        self._model = model
        self._batch_size = batch_size
        self._device = device

    def loaded(self) -> LoadedModel:
        if isinstance(self._model, ModelSpec):
            self._model = models.load(self._model, self._device)
        return self._model

    @contextmanager
    def open(self) -> Iterator[Policy]:
        loaded = self.loaded()
        with for_inference(loaded.model):
            yield LocalPolicy(loaded, self._batch_size)
