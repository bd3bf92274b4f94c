"""Replies from a model in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.generation.decoding import Row, decode
from tooltune.generation.guided import Chooser
from tooltune.generation.models import Loaded, context_length
from tooltune.generation.request import Request
from tooltune.trace import Reply

# A reply that can no longer parse is ended here, with enough of it kept to show what went wrong.
_HOPELESS_TOKENS = 32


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


@contextmanager
def for_inference(model: Any) -> Iterator[None]:
    """Merges LoRA into copies of the weights, so that training goes on from exactly the same numbers.

    Only in fp32: a 16-bit merge rounds away part of the adapter.
    """
    from peft.tuners.lora import Linear as Lora

    was_training = model.training
    model.eval()
    linear = [each for each in model.modules() if type(each) is torch.nn.Linear and each.weight.dtype == torch.float32]
    weights = {each.weight: each.weight.data for each in linear if not each.weight.requires_grad or not was_training}
    layers = [each for each in model.modules() if type(each) is Lora and each.base_layer.weight in weights]
    layers = [each for each in layers if not each.merged and not any(each.lora_bias.values())]
    narrow = model.device.type == "cpu" and model.dtype == torch.bfloat16
    factors = [each for name, each in model.named_parameters() if narrow and ".lora_" in name]
    weights |= {each: each.data for each in factors}
    try:
        with torch.no_grad():
            for weight in factors:  # As in training, under autocast. In fp32 these small products would dominate.
                weight.data = weight.data.to(model.dtype)
            for layer in layers:
                layer.base_layer.weight.data = layer.base_layer.weight.data.clone()
                layer.merge()
            for weight in weights if model.device.type == "cpu" and not narrow else ():
                weight.data = weight.data.t().contiguous().t()  # Small batches multiply faster in this layout.
        yield
    finally:
        for weight, data in weights.items():
            weight.data = data
        for layer in layers:
            layer.merged_adapters.clear()
        model.train(was_training)


class LocalGenerator:
    def __init__(self, loaded: Loaded, max_new_tokens: int = 512, batch_size: int = 32) -> None:
        self.loaded, self._limit, self._batch_size = loaded, max_new_tokens, batch_size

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
        reply = self.loaded.fmt.parse(self.loaded.decode(row.new))
        return reply if row.status == "ok" else replace(reply, status="cut_off")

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
            row.enough = lambda new: len(new) == _HOPELESS_TOKENS and self.loaded.fmt.hopeless(self.loaded.decode(new))
            places[row] = index
        for row in self.run(list(places)):
            if row.status:
                yield places[row], self.reply(row)
