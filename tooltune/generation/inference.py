"""Sets a model up for decoding, and gives it back exactly as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from tooltune.generation import cpu
from tooltune.generation.decoding import only_full_attention


@contextmanager
def for_inference(model: Any) -> Iterator[None]:
    """Merges LoRA into copies of the weights, so that training goes on from exactly the same numbers.

    Only in fp32: a 16-bit merge rounds away part of the adapter.
    """
    from peft.tuners.lora import Linear as Lora

    was_training = model.training
    model.eval()
    linear = [each for each in model.modules() if type(each) is torch.nn.Linear]
    linear = [each for each in linear if each.weight.dtype == model.dtype]
    linear = [each for each in linear if not each.weight.requires_grad or not was_training]
    weights = {each.weight: each.weight.data for each in linear if model.dtype == torch.float32}
    layers = [each for each in model.modules() if type(each) is Lora and each.base_layer.weight in weights]
    layers = [each for each in layers if not each.merged and not any(each.lora_bias.values())]
    try:
        with torch.no_grad():
            for layer in layers:
                layer.base_layer.weight.data = layer.base_layer.weight.data.clone()
                layer.merge()
        with _tuned_for_cpu(model, linear) if model.device.type == "cpu" else nullcontext():
            yield
    finally:
        for weight, data in weights.items():
            weight.data = data
        for layer in layers:
            layer.merged_adapters.clear()
        model.train(was_training)


@contextmanager
def _tuned_for_cpu(model: Any, linear: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:

        def swap(weight: torch.Tensor, data: torch.Tensor) -> None:
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = data

        if cpu.prefers_onednn(model.dtype):
            stack.enter_context(cpu.replaced({layer: cpu.packed(layer) for layer in linear}))
        elif model.dtype == torch.float32:
            for layer in linear:  # Small batches multiply faster in this layout.
                swap(layer.weight, layer.weight.data.t().contiguous().t())
        if model.dtype == torch.bfloat16:
            for weight in (each for name, each in model.named_parameters() if ".lora_" in name):
                swap(weight, weight.data.bfloat16())  # As in training, under autocast.
            if only_full_attention(model.config):
                stack.enter_context(cpu.folded_attention(model))
        yield
