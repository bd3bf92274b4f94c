"""Sets a model up for decoding, and gives it back exactly as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import PreTrainedModel

from tooltune.generation import cpu
from tooltune.generation.kv_cache import only_full_attention


@contextmanager
def for_inference(model: PreTrainedModel) -> Iterator[None]:
    """Within it the model is fit only for decoding. Afterwards training goes on from exactly the same numbers."""
    layers = _frozen_linear_layers(model)
    with ExitStack() as undo:
        undo.callback(model.train, model.training)
        model.eval()
        if model.dtype == torch.float32:  # A 16-bit merge rounds away part of the adapter.
            _merge_into_copies(model, layers, undo)
        if model.device.type == "cpu":
            _tune_for_cpu(model, layers, undo)
        yield


def _frozen_linear_layers(model: PreTrainedModel) -> list[torch.nn.Linear]:
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    layers = [layer for layer in layers if layer.weight.dtype == model.dtype]
    return [layer for layer in layers if not (model.training and layer.weight.requires_grad)]


def _swap(weight: torch.Tensor, data: torch.Tensor, undo: ExitStack) -> None:
    undo.callback(setattr, weight, "data", weight.data)
    weight.data = data


@torch.no_grad()
def _merge_into_copies(model: PreTrainedModel, layers: list[torch.nn.Linear], undo: ExitStack) -> None:
    from peft.tuners.lora import Linear as Lora

    frozen = set(layers)
    for lora in model.modules():
        if type(lora) is Lora and lora.base_layer in frozen and not lora.merged and not any(lora.lora_bias.values()):
            _swap(lora.base_layer.weight, lora.base_layer.weight.data.clone(), undo)
            undo.callback(lora.merged_adapters.clear)
            lora.merge()


def _tune_for_cpu(model: PreTrainedModel, layers: list[torch.nn.Linear], undo: ExitStack) -> None:
    if cpu.packs_for_decoding(model.dtype):
        undo.enter_context(cpu.replaced({layer: cpu.packed(layer) for layer in layers}))
    elif model.dtype == torch.float32:
        for layer in layers:  # Small batches multiply faster in this layout.
            _swap(layer.weight, layer.weight.data.t().contiguous().t(), undo)
    if model.dtype == torch.bfloat16:
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                _swap(weight, weight.data.bfloat16(), undo)  # As in training, under autocast.
        if only_full_attention(model.config):
            undo.enter_context(cpu.folded_attention(model))
