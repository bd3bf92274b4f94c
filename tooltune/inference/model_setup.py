"""Sets a model up for decoding, and gives it back exactly as it was."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from tooltune.inference import cpu
from tooltune.inference.kv_cache import only_full_attention

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as Lora


@contextmanager
def for_inference(model: PreTrainedModel) -> Iterator[None]:
    """Within it the model is fit only for decoding. Afterwards training goes on from exactly the same numbers.

    It keeps no second copy of the weights where it can help it, so LoRA is run beside them and not merged.
    """
    layers = _frozen_linear_layers(model)
    with ExitStack() as undo:
        undo.callback(model.train, model.training)
        model.eval()
        users = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        own_weights = {layer for layer in layers if users[layer.weight] == 1}  # A tied head's are the embeddings too.
        _speed_up_lora(model, own_weights, undo)
        if model.device.type == "cpu":
            # Other architectures have layers that read a linear layer's weights without calling it.
            _lay_out_for_cpu(layers, own_weights if only_full_attention(model.config) else set(), undo)
        yield


def _frozen_linear_layers(model: PreTrainedModel) -> list[torch.nn.Linear]:
    named = [(name, layer) for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    layers = [layer for name, layer in named if layer.weight.dtype == model.dtype and ".lora_" not in name]
    return [layer for layer in layers if not (model.training and layer.weight.requires_grad)]


def _swap(weight: torch.Tensor, data: torch.Tensor, undo: ExitStack) -> None:
    undo.callback(setattr, weight, "data", weight.data)
    weight.data = data


@torch.no_grad()
def _speed_up_lora(model: PreTrainedModel, own_weights: set[torch.nn.Linear], undo: ExitStack) -> None:
    """Takes the layers whose weights PEFT still reads out of `own_weights`."""
    from peft.tuners.lora import Linear as Lora

    forwards = {}
    for lora in model.modules():
        base = getattr(lora, "base_layer", None)
        if base not in own_weights:
            continue
        if type(lora) is not Lora or lora.disable_adapters or any(lora.lora_bias.values()):
            own_weights.remove(base)
        elif lora.merged or not lora.active_adapters:
            continue
        elif not lora.lora_variant:
            forwards[lora] = _low_rank_forward(lora)
        elif model.dtype == torch.float32:  # DoRA is slow unless merged. A 16-bit merge rounds away part of it.
            _swap(base.weight, base.weight.data.clone(), undo)
            undo.callback(lora.merged_adapters.clear)
            lora.merge()
        else:
            own_weights.remove(base)
    undo.enter_context(cpu.replaced(forwards))


def _low_rank_forward(lora: "Lora") -> partial[torch.Tensor]:
    (name,) = lora.active_adapters
    down, up = lora.lora_A[name].weight, lora.lora_B[name].weight * lora.scaling[name]
    # Rounded to the base layer's precision, as in training.
    return partial(_with_low_rank, lora.base_layer, *(each.t().to(lora.base_layer.weight.dtype) for each in (down, up)))


def _with_low_rank(base: torch.nn.Linear, down: torch.Tensor, up: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    output = base.forward(x)
    low = x.reshape(-1, len(down)).to(down.dtype) @ down
    return torch.addmm(output.flatten(0, -2), low, up).view(output.shape)


def _lay_out_for_cpu(layers: list[torch.nn.Linear], only_called: set[torch.nn.Linear], undo: ExitStack) -> None:
    """Small batches multiply faster in another layout. The layers in `only_called` give up their usual one."""
    forwards: dict[torch.nn.Module, partial[torch.Tensor]] = {}
    for layer in layers:
        weight = layer.weight
        if "forward" in vars(layer) or not weight.is_contiguous():
            continue
        if cpu.packs_for_decoding(weight.dtype):
            packed = cpu.packed(weight)
            bias = None if layer.bias is None else layer.bias.detach()
            forwards[layer] = partial(cpu.onednn_linear, weight=packed, bias=bias)
            if layer in only_called:
                undo.callback(_restore, weight, [packed])
                weight.data = weight.new_full((), torch.nan).expand_as(weight)
        elif weight.dtype == torch.float32:
            undo.callback(_restore, weight, [])
            weight.data = weight.data.t().contiguous().t()
    undo.enter_context(cpu.replaced(forwards))
    forwards.clear()


def _restore(weight: torch.Tensor, packed: list[torch.Tensor]) -> None:
    """The packed copy comes in a list, so that each is freed as its weight comes back."""
    weight.data = packed.pop().to_dense() if packed else weight.data.contiguous()
