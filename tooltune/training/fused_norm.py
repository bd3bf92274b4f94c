"""RMSNorm as one CUDA kernel. transformers spells it as eight, most of which read and write fp32."""

from contextlib import AbstractContextManager
from functools import partial

import torch

from tooltune.inference.cpu import replaced

# Two roundings to 16 bits differ by less, and another formula by far more.
_ROUNDED = 1e-2


def _fused(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    weight = layer.get_parameter("weight")
    if x.dtype != weight.dtype:  # The layer's own code decides the type of the result.
        return type(layer).forward(layer, x)
    with torch.autocast(x.device.type, enabled=False):  # It would widen the result to fp32.
        return torch.nn.functional.rms_norm(x, weight.shape, weight, vars(layer)["variance_epsilon"])


def _is_plain(layer: torch.nn.Module) -> bool:
    weight = getattr(layer, "weight", None)
    is_norm = type(layer).__name__.endswith("RMSNorm") and "variance_epsilon" in vars(layer)
    if not (is_norm and isinstance(weight, torch.nn.Parameter) and weight.dim() == 1):
        return False
    x = torch.randn(1, 4, len(weight), generator=torch.Generator().manual_seed(0)).add(0.5).to(weight)
    with torch.no_grad():
        wanted, found = layer(x), _fused(layer, x)
    return bool(found.dtype == wanted.dtype and (found - wanted).abs().mean() <= _ROUNDED * wanted.abs().mean())


def plain_norms(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers that `fused_norms` can run. Each is tried, since some families add one to the weight."""
    return [layer for layer in model.modules() if _is_plain(layer)]


def fused_norms(layers: list[torch.nn.Module]) -> AbstractContextManager[None]:
    return replaced({layer: partial(_fused, layer) for layer in layers})
