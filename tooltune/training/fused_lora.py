"""LoRA with fewer passes over the activations. The results stay the same."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as Lora

from tooltune.inference.cpu import linear, replaced


class _LoraProduct(torch.autograd.Function):
    """Adds the low-rank term inside the matrix product. PEFT makes three more passes over the activations."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        a: torch.Tensor,
        b: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        low = linear(x, a).mul_(scale).view(-1, len(a))
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale = scale
        output = linear(x, weight, bias)
        output.view(-1, len(weight)).addmm_(low, b.t())
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1])
        grad_low = linear(grad, b.t()).mul_(ctx.scale)
        grad_x = linear(grad, weight.t()).addmm_(grad_low, a).view(x.shape) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_low.t() @ x.reshape(-1, x.shape[-1]), (low.t() @ grad).t(), None


def _fused(layer: Lora, x: torch.Tensor) -> torch.Tensor:
    if layer.disable_adapters or layer.merged:
        return Lora.forward(layer, x)
    base = layer.base_layer
    name = layer.active_adapters[0]
    # Beside 16-bit weights, LoRA's own stay in fp32 and are rounded for each product, as under autocast.
    x, a, b = (each.to(base.weight.dtype) for each in (x, layer.lora_A[name].weight, layer.lora_B[name].weight))
    return _LoraProduct.apply(x, base.weight, base.bias, a, b, layer.scaling[name])


def _is_plain(layer: Lora) -> bool:
    return (
        type(layer.base_layer) is torch.nn.Linear
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
        and not any(weight.requires_grad for weight in layer.base_layer.parameters())
        and all(isinstance(dropout, torch.nn.Identity) for dropout in layer.lora_dropout.values())
    )


def plain_lora_layers(model: torch.nn.Module) -> list[Lora]:
    """The layers that `fused_lora` can run: no quantisation, DoRA, dropout or trained bias."""
    layers: list[Lora] = [layer for layer in model.modules() if type(layer) is Lora]
    return [layer for layer in layers if _is_plain(layer)]


def fused_lora(layers: list[Lora]) -> AbstractContextManager[None]:
    return replaced({layer: partial(_fused, layer) for layer in layers})
