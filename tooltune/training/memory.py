"""Chooses the tokens in a pass, and whether activations must be checkpointed."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from tooltune.training.examples import Encoded
from tooltune.training.tree import in_tree_order

# Passes of this size already keep the device busy.
_ENOUGH_TOKENS = {"cpu": 512, "cuda": 8192}


def longest(dataset: Sequence[Encoded]) -> int:
    return max(len(tokens.ids) for trace in dataset for tokens in trace.sequences)


def token_budget(dataset: Sequence[Encoded], device: torch.device, room: int) -> int:
    """Large enough for the longest sequence, and for a long shared prefix to serve many branches."""
    shared = sorted(
        size for _, size in in_tree_order([tokens for trace in dataset[:2000] for tokens in trace.sequences])
    )
    wanted = max(_ENOUGH_TOKENS.get(device.type, 512), int(1.5 * shared[len(shared) // 2]))
    return max(longest(dataset), min(wanted, room))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # A container sees its host's memory.
    if limit.exists() and limit.read_text().strip().isdigit():
        free = min(free, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def tokens_that_fit(model: Any) -> int:
    """An estimate, for a pass without checkpointing, that leaves a third of the free memory spare."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None)
    values = 14 * config.hidden_size + 5 * (inner if isinstance(inner, int) else 4 * config.hidden_size)
    return int(free_bytes(model.device) / 1.5 / (values * config.num_hidden_layers * max(model.dtype.itemsize, 3)))
