"""A rough estimate of a run's time and memory, from the model's shape and a timed matrix product."""

import math
import time
from collections.abc import Sequence
from functools import cache
from itertools import islice

import torch
from transformers import PreTrainedConfig

from tooltune.config import AUTO, Config, SharingConfig
from tooltune.envs.items import Benchmark
from tooltune.envs.task_sets import TaskSet
from tooltune.evaluation.suite import Suite
from tooltune.formats.frames import has_own_form
from tooltune.inference.models import pick_dtype
from tooltune.inference.pretrained import load_config
from tooltune.store.records import Schedule
from tooltune.training import replay
from tooltune.training.data.batching import Updates
from tooltune.training.data.datum import Example, longest
from tooltune.training.job import Setup
from tooltune.training.prefix_tree import memory
from tooltune.training.prefix_tree.plan import BUSY_TOKENS, packer_for
from tooltune.training.retention import is_checked
from tooltune.training.scoring import FIT_STEPS
from tooltune.utils.progress import duration

# The share of a pass that goes to the weights' matrix products.
_EFFICIENCY = 0.5
# What these cost, in tokens of a forward pass: one decoded reply with its prompt, and one round of replay.
_REPLY_TOKENS = 500
_ROUND_TOKENS = 900
_STEPS_IN_A_TASK = 3
_PROBES = 18
_UPDATES_SAMPLED = 20
_TIMED_SECONDS = 0.3


def likely_updates(
    dataset: Sequence[Example], traces_per_update: int, seed: int, sharing: SharingConfig, device: torch.device
) -> Updates:
    """The updates of a run in one process, on a model that can share prefixes."""
    packer = packer_for(sharing.enabled, device, sharing.token_budget or BUSY_TOKENS[device.type])
    return Updates(list(dataset), traces_per_update, seed, packer, group=sharing.group)


def describe(
    config: Config, setup: Setup, updates: Updates, schedule: Schedule, suite: Suite | None, ranks: int
) -> str:
    """The phases of the run with their times, and its memory."""
    shape = load_config(setup.model).get_text_config()
    dtype = pick_dtype(setup.model, setup.device)
    layers = shape.num_hidden_layers
    used = layers * memory.weights_in_a_layer(shape, getattr(shape, "num_experts_per_tok", None) or 1)
    per_token = 2 * used / (_EFFICIENCY * _operations_per_second(setup.device, dtype) * ranks)
    phases = _forward_tokens(config, setup, updates, schedule, suite)
    listed = "; ".join(f"{name} {duration(tokens * per_token)}" for name, tokens in phases.items() if tokens)
    weights = _weights(shape) * (setup.model.bits / 8 if setup.model.bits else dtype.itemsize)
    tokens = longest(updates.dataset) + updates.packer.budget
    activations = tokens * layers * memory.values_in_a_layer(shape) * dtype.itemsize
    lines = [
        f"{schedule.updates:,} updates of {updates.traces_per_update} traces, in {schedule.epochs:.3g} epochs.",
        f"Time, roughly: {duration(sum(phases.values()) * per_token)} on {setup.device.type} ({listed}).",
        f"Memory: {weights / 2**30:.1f} GiB of weights, and about {activations / 2**30:.1f} GiB of activations, "
        "or less with checkpointing.",
    ]
    if schedule.held_out_until:
        lines.append(f"With so little data, the validation split is trained on after epoch {schedule.held_out_until}.")
    return "\n".join(lines)


def _forward_tokens(
    config: Config, setup: Setup, updates: Updates, schedule: Schedule, suite: Suite | None
) -> dict[str, float]:
    """The cost of each phase. With frozen weights, a backward pass costs as much as a forward pass."""
    sample = [step["update"].computed_tokens for step in islice(updates, _UPDATES_SAMPLED)]
    phases = {"replay": 0.0, "updates": 2.0 * schedule.updates * sum(sample) / len(sample), "scoring": 0.0}
    calls_tools = has_own_form(setup.tokenizer) or bool(setup.start.card)
    if calls_tools and config.data.replay == AUTO:
        per_update = replay.rounds_per_update(updates.traces_per_update)
        phases["replay"] = replay.rounds_wanted(schedule.updates * per_update) * _ROUND_TOKENS
        phases["replay"] += 2 * replay.GENERAL_ROUNDS * _ROUND_TOKENS * bool(config.kl.null_space)
        phases["updates"] += 2 * schedule.updates * per_update * _ROUND_TOKENS
    elif calls_tools and config.data.replay:
        phases["replay"] = replay.examples_wanted(len(updates.dataset), config.data.replay) * _REPLY_TOKENS
        phases["updates"] /= 1 - config.data.replay
    if suite:
        phases["scoring"] = _replies(config, schedule, suite) * _REPLY_TOKENS
    if calls_tools and is_checked(config.eval):
        phases["retention check"] = 2 * (3 * config.eval.retention_size + _PROBES) * _REPLY_TOKENS
    return phases


def _replies(config: Config, schedule: Schedule, suite: Suite) -> int:
    epochs = math.ceil(schedule.epochs)
    replies = FIT_STEPS
    for benchmark in suite.benchmarks("dev"):
        last_scored = (schedule.held_out_until or epochs) if benchmark.is_own else epochs
        replies += _steps(benchmark) * (1 + last_scored)
    if config.eval.final and config.eval.split != "dev":
        replies += 2 * sum(_steps(each) for each in suite.benchmarks(config.eval.split) if not each.is_own)
    return replies


def _steps(benchmark: Benchmark | TaskSet) -> int:
    return len(benchmark.items) if isinstance(benchmark, Benchmark) else _STEPS_IN_A_TASK * len(benchmark.tasks)


def _weights(shape: PreTrainedConfig) -> int:
    experts = getattr(shape, "num_local_experts", None) or getattr(shape, "num_experts", None) or 1
    return shape.num_hidden_layers * memory.weights_in_a_layer(shape, experts) + shape.vocab_size * shape.hidden_size


@cache
def _operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The mean over a while, since a shared processor's fastest moment says little of its pace."""
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    (matrix @ matrix)[0, 0].item()  # Reading a value waits for a GPU.
    started, products = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        (matrix @ matrix)[0, 0].item()
        products += 1
    return 2 * size**3 * products / seconds
