"""Each CPU kernel alone: one forward and backward pass of the real model, with and without it."""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import MODEL, report
from benchmarks.workloads import load_model
from tooltune.inference import cpu
from tooltune.training.data.datum import Datum
from tooltune.training.fused_lora import fused_lora, plain_lora_layers
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.micro_batches import TreePacker

_TOKENS = 512
# Each arm adds one kernel to an earlier arm: its name, that arm, and the kernels that are on.
ARMS = {
    "plain": (None, set()),
    "fused_lora": ("plain", {"fused"}),
    "onednn": ("fused_lora", {"fused", "onednn"}),
}


def seconds_of_a_pass(forward: Forward, switched_on: set[str]) -> float:
    tokens = Datum(np.arange(_TOKENS + 1, dtype=np.int32), np.arange(_TOKENS + 1) > 0.9 * _TOKENS)
    layers = plain_lora_layers(forward.model) if "fused" in switched_on else []
    with ExitStack() as stack:
        stack.enter_context(patch.object(cpu, "prefers_onednn", lambda _: "onednn" in switched_on))
        stack.enter_context(fused_lora(layers))
        stack.enter_context(forward.active())
        started = time.perf_counter()
        for prediction in forward.walk(TreePacker(_TOKENS).split([tokens], ranks=1)[0]):
            prediction.log_probs.sum().backward()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    forward = Forward(load_model(MODEL, "cpu", torch.float32).train(), torch.device("cpu"), "cpu_flash")
    seconds_of_a_pass(forward, set())
    rounds = [
        {name: seconds_of_a_pass(forward, on) for name, (_, on) in ARMS.items()} for _ in range(arguments.repeats)
    ]
    gains = {
        name: round(median(seconds[without] / seconds[name] for seconds in rounds), 2)
        for name, (without, _) in ARMS.items()
        if without
    }
    report({"onednn_is_used_here": cpu.prefers_onednn(torch.float32), "speed_up": gains}, arguments.output)


if __name__ == "__main__":
    main()
