"""Replies from a model whose weights are split over the ranks by FSDP2, so that it need not fit on one device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_prepare_model
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_outputs import CausalLMOutput

from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.local import LocalPolicy, LocalSource
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Policy


class ShardedSource(LocalSource):
    """Each forward pass gathers weights from all ranks, so all must open it and send it the same requests."""

    collective = True

    def __init__(
        self, model: ModelSpec | LoadedModel, batch_size: int | None, device: torch.device, mixed_precision: str
    ) -> None:
        """`mixed_precision` is the trainer's, since the first `Accelerator` of a process fixes it for all."""
        super().__init__(model, batch_size, device)
        self._mixed_precision = mixed_precision

    def loaded(self) -> LoadedModel:
        if isinstance(self._model, ModelSpec):
            self._model = models.load(self._model, self._device, to_shard=True)
            self._model.model = fsdp2_prepare_model(
                Accelerator(mixed_precision=self._mixed_precision), self._model.model
            )
        return self._model

    @contextmanager
    def open(self) -> Iterator[Policy]:
        loaded = self.loaded()
        model = loaded.model
        was_training = model.training
        model.eval()
        try:
            with model.register_forward_hook(_take_first_ranks_logits):
                yield LocalPolicy(loaded, self._batch_size)
        finally:
            model.train(was_training)
            for module in model.modules():
                if isinstance(module, FSDPModule):  # Some stay gathered after a pass, for a backward pass.
                    module.reshard()


def _take_first_ranks_logits(_model: torch.nn.Module, _inputs: object, output: CausalLMOutput) -> None:
    """If rounding led one rank to another token, it would end its row at another time, and the others would hang."""
    output.logits = output.logits.contiguous()
    torch.distributed.broadcast(output.logits, src=0)
