"""What bf16 gains on a CPU that has it: one forward and backward pass of the default model, over one long sequence."""

import argparse
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import report
from benchmarks.kernel_speed import seconds_of_a_pass
from benchmarks.workloads import load_model
from tooltune.config import ModelConfig
from tooltune.inference import cpu
from tooltune.training.prefix_tree.forward import Forward

_TOKENS = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    if not cpu.prefers_onednn(torch.bfloat16):
        parser.error("it needs an AMD processor with bf16 instructions")
    wide, narrow = (
        Forward(load_model(ModelConfig.name, "cpu", dtype).train(), torch.device("cpu"), "cpu_flash")
        for dtype in (torch.float32, torch.bfloat16)
    )
    arms = {
        "fp32": (wide, {"fused", "onednn"}),
        "bf16_with_flash": (narrow, {"fused"}),
        "bf16": (narrow, {"fused", "onednn"}),
    }
    rounds = [{name: seconds_of_a_pass(*arm, _TOKENS) for name, arm in arms.items()} for _ in range(arguments.repeats)]
    gains = {name: round(median(seconds["fp32"] / seconds[name] for seconds in rounds), 2) for name in list(arms)[1:]}
    report({"model": ModelConfig.name, "tokens": _TOKENS, "speed_up": gains}, arguments.output)


if __name__ == "__main__":
    main()
