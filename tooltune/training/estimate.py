"""A rough estimate of a run's time and memory, from the model's shape and the device's pace."""

import math
from collections.abc import Sequence
from itertools import islice
from statistics import fmean

import torch
from transformers import PreTrainedConfig

from tooltune.config import Config, SharingConfig
from tooltune.envs.items import Benchmark
from tooltune.envs.task_sets import TaskSet
from tooltune.evaluation.suite import Suite
from tooltune.inference.models import dtype_name, pick_dtype
from tooltune.inference.pretrained import load_config
from tooltune.store.records import Schedule
from tooltune.training import replay
from tooltune.training.data.batching import Updates
from tooltune.training.data.datum import Example, longest
from tooltune.training.data.encode import FIT_STEPS
from tooltune.training.job import Setup
from tooltune.training.pace import Pace
from tooltune.training.prefix_tree import memory
from tooltune.training.prefix_tree.plan import BUSY_TOKENS, packer_for
from tooltune.training.retention import examples_to_decode, is_checked, may_call_tools, replays_with_kl
from tooltune.utils.progress import duration

# What one decoded reply costs with its prompt, in tokens of a forward pass. Over one tool list, prompts share most.
_REPLY_TOKENS = 500
_OWN_REPLY_TOKENS = 200
# An example of decoded replay, which shares its tool list with others.
_EXAMPLE_TOKENS = 160
# A round of replay, and the cost of finding the null space in rounds.
_ROUND_TOKENS = 1100
_NULL_SPACE_ROUNDS = 8
# How many tokens a token attends to: in replay and BFCL, and as a share of one of the user's sequences.
_GENERAL_CONTEXT = 400
_SEEN_SHARE = 0.75
_STEPS_IN_A_TASK = 3
_PROBES = 18
_UPDATES_SAMPLED = 20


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
    phases = _seconds(config, setup, updates, schedule, suite, Pace.timed(shape, setup.device, dtype, ranks))
    listed = "; ".join(f"{name} {duration(seconds)}" for name, seconds in phases.items() if seconds)
    weights = _weights(shape) * (setup.model.bits / 8 if setup.model.bits else dtype.itemsize)
    tokens = longest(updates.dataset) + updates.packer.budget
    activations = tokens * layers * memory.values_in_a_layer(shape) * dtype.itemsize
    epochs = "1 epoch" if schedule.epochs == 1 else f"{schedule.epochs:.3g} epochs"
    lines = [
        f"{schedule.updates:,} updates of {updates.traces_per_update} traces, in {epochs}.",
        f"Time, roughly: {duration(sum(phases.values()))} on {setup.device.type}, in {dtype_name(dtype)} ({listed}).",
        f"Memory: {weights / 2**30:.1f} GiB of weights, and about {activations / 2**30:.1f} GiB of activations, "
        "or less with checkpointing.",
    ]
    if schedule.held_out_until:
        lines.append(f"With so little data, the validation split is trained on after epoch {schedule.held_out_until}.")
    return "\n".join(lines)


def _seconds(
    config: Config, setup: Setup, updates: Updates, schedule: Schedule, suite: Suite | None, pace: Pace
) -> dict[str, float]:
    """The time of each phase."""
    sample = [step["update"] for step in islice(updates, _UPDATES_SAMPLED)]
    length = fmean(len(datum.ids) for update in sample for datum in update.datums)
    update = fmean(each.computed_tokens for each in sample) * pace.training(_SEEN_SHARE * length)
    general_reply = _REPLY_TOKENS * pace.forward(_GENERAL_CONTEXT)
    phases = {"replay": 0.0, "updates": schedule.updates * update, "scoring": 0.0}
    calls_tools = may_call_tools(setup)
    if calls_tools and replays_with_kl(config, setup):
        uses = schedule.updates * replay.rounds_per_update(updates.traces_per_update)
        trained_round = _ROUND_TOKENS * pace.training(_GENERAL_CONTEXT)
        phases["replay"] = replay.rounds_wanted(uses) * _ROUND_TOKENS * pace.forward(_GENERAL_CONTEXT)
        phases["replay"] += _NULL_SPACE_ROUNDS * trained_round * bool(config.kl.null_space)
        phases["updates"] += uses * trained_round
    elif calls_tools and config.data.replay:
        examples = examples_to_decode(config, len(updates.dataset))
        phases["replay"] = examples * general_reply
        phases["updates"] += examples * schedule.epochs * _EXAMPLE_TOKENS * pace.training(_GENERAL_CONTEXT)
    if suite:
        own, general = _replies(config, schedule, suite)
        phases["scoring"] = own * _OWN_REPLY_TOKENS * pace.forward(length) + general * general_reply
    if calls_tools and is_checked(config.eval):
        phases["retention check"] = 2 * (3 * config.eval.retention_size + _PROBES) * general_reply
    return phases


def _replies(config: Config, schedule: Schedule, suite: Suite) -> tuple[int, int]:
    """How many are decoded over the user's own tools, and how many over BFCL's."""
    epochs = math.ceil(schedule.epochs)
    dev = suite.benchmarks("dev")
    own = FIT_STEPS + (1 + (schedule.held_out_until or epochs)) * sum(_steps(each) for each in dev if each.is_own)
    general = (1 + epochs) * sum(_steps(each) for each in dev if not each.is_own)
    if config.eval.final and config.eval.split != "dev":
        general += 2 * sum(_steps(each) for each in suite.benchmarks(config.eval.split) if not each.is_own)
    return own, general


def _steps(benchmark: Benchmark | TaskSet) -> int:
    return len(benchmark.items) if isinstance(benchmark, Benchmark) else _STEPS_IN_A_TASK * len(benchmark.tasks)


def _weights(shape: PreTrainedConfig) -> int:
    experts = getattr(shape, "num_local_experts", None) or getattr(shape, "num_experts", None) or 1
    return shape.num_hidden_layers * memory.weights_in_a_layer(shape, experts) + shape.vocab_size * shape.hidden_size
