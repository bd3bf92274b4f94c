"""Keeps LoRA in the null space of general tool use: blind to the inputs on which the decision to call depends.

That decision is made mostly at tokens that every prompt has, such as the end of the user's turn, where a layer's inputs
are nearly the same whatever the tools. A free adapter learns there first, so what one job teaches, such as "always
call", spills over to every other. Without those directions it must read what is particular to the job.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tooltune.errors import missing_from_run
from tooltune.ranks import Ranks
from tooltune.training.data.datum import Datum
from tooltune.utils import progress
from tooltune.utils.files import atomic_file

FILE = "null-space.safetensors"

_DOING = "Finding the null space"
_MOST_TOKENS = 1024
# A narrow layer gives up no more than this share of its directions.
_LARGEST_SHARE = 1 / 8


@dataclass(frozen=True)
class Decisions:
    """Conversations of general tool use, labelled wherever `call_token` would start a call."""

    conversations: Sequence[Datum]
    call_token: int


class NullSpace(TrainerCallback):
    """Takes `size` directions out of each layer's A matrix, and out of every step that it makes."""

    def __init__(self, model: torch.nn.Module, decisions: Decisions, size: int) -> None:
        self._model = model
        self._decisions = decisions
        self._size = size
        self._directions: dict[str, torch.Tensor] = {}

    def start(self, folder: Path, ranks: Ranks, device: torch.device, is_untrained: bool) -> None:
        """The directions are found before the first update, and saved in `folder` for a resume."""
        file = folder / FILE
        if is_untrained:
            inputs = self._inputs(device)  # On every rank, since they may hold the model between them.
            layers = progress.shown(inputs.items(), _DOING, "layers", len(inputs))
            ranks.once(lambda: _save(file, {name: self._main_directions(rows) for name, rows in layers}))
        if not ranks.once(file.exists):
            raise missing_from_run(file)
        self._directions = {name: each.to(device) for name, each in ranks.each(lambda: load_file(file)).items()}
        if is_untrained:
            self._project(gradients=False)  # B is still zero, so this changes no output.

    def project_gradients(self) -> None:
        """Before Adam scales them, or its step would be mostly the common part, and then be taken away."""
        self._project(gradients=True)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._project(gradients=False)

    def _layers(self) -> dict[str, LoraLayer]:
        layers = self._model.named_modules()
        return {_plain(name): layer for name, layer in layers if isinstance(layer, LoraLayer) and layer.lora_A}

    @torch.no_grad()
    def _project(self, gradients: bool) -> None:
        for name, layer in self._layers().items():
            [a] = layer.lora_A.values()
            values = a.weight.grad if gradients else a.weight
            if name in self._directions and values is not None:
                rows = values.to_local() if isinstance(values, DTensor) else values  # FSDP gives a rank whole rows.
                directions = self._directions[name].to(rows)
                rows -= rows @ directions @ directions.T

    def _inputs(self, device: torch.device) -> dict[str, torch.Tensor]:
        """For each layer, the inputs to which the decision to call is most sensitive, each scaled by how much."""
        found: dict[str, torch.Tensor] = {}

        def weigh(name: str, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
            rows = inputs * gradient.flatten(0, -2).float().norm(dim=1, keepdim=True).cpu()
            rows = torch.cat([found[name].float(), rows]) if name in found else rows
            found[name] = rows[rows.norm(dim=1).argsort(descending=True)[:_MOST_TOKENS]].bfloat16()

        def watch(name: str, layer: LoraLayer, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            [a] = layer.lora_A.values()
            if inputs[0].shape[-1] == a.weight.shape[1] and isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(partial(weigh, name, inputs[0].detach().flatten(0, -2).cpu()))

        self._model.eval()
        with ExitStack() as hooks:
            for name, layer in self._layers().items():
                hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
            for datum in progress.shown(self._decisions.conversations, _DOING, "conversations"):
                ids = torch.from_numpy(datum.inputs[None]).to(device, torch.long)
                places = torch.from_numpy(np.flatnonzero(datum.predicts)).to(device)
                logits = self._model(input_ids=ids, use_cache=False, logits_to_keep=places).logits[0].float()
                call = torch.tensor([self._decisions.call_token], device=device)
                log_odds = logits[:, call[0]] - logits.index_fill(1, call, -torch.inf).logsumexp(1)
                log_odds.mean().backward()
        self._model.zero_grad()
        self._model.train()
        return found

    def _main_directions(self, rows: torch.Tensor) -> torch.Tensor:
        """The top right singular vectors, as columns."""
        inputs = rows.float()
        size = min(self._size, int(_LARGEST_SHARE * inputs.shape[1]), len(inputs))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, _, directions = torch.svd_lowrank(inputs, q=min(size + 16, *inputs.shape), niter=2)
        return directions[:, :size].contiguous()


def _plain(name: str) -> str:
    """A module's name, with or without activation checkpointing, which a resumed run may choose anew."""
    return name.replace("_checkpoint_wrapped_module.", "")


def _save(file: Path, directions: dict[str, torch.Tensor]) -> None:
    with atomic_file(file, "wb") as target:
        target.write(save(directions))
