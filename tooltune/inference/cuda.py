"""Settings and facts that matter on a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """SDPA prefers cuDNN on recent cards, and cuDNN builds a plan for every new shape. Ours seldom repeat."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def shards_weights() -> bool:
    """Whether accelerate was launched with FSDP, and will use it. On CPUs it runs DDP instead."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and _has_gpu()


def _has_gpu() -> bool:
    return torch.cuda.is_available()


def hub_kernels() -> list[str]:
    """The kernels that this process took from the Hub, as `REPOSITORY@COMMIT`."""
    from kernels import get_loaded_kernels

    sources = [kernel.repo_info for kernel in get_loaded_kernels() if kernel.repo_info]
    return sorted({f"{source.repo_id}@{source.revision}" for source in sources})
