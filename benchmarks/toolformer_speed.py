"""Toolformer's batched filter against computing each loss on its own."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import report
from tooltune.config import ModelConfig, TargetConfig, ToolformerConfig
from tooltune.generation import models
from tooltune.generation.adapters import ModelSpec
from tooltune.generation.inference import for_inference
from tooltune.toolformer.annotate import Annotator
from tooltune.toolformer.texts import SAMPLE, read_texts
from tooltune.toolformer.tools import load_tools
from tooltune.toolformer.wire import Candidate, Wire


@torch.no_grad()
def direct_loss(model: Any, wire: Wire, ids: list[int], before: str, position: int) -> float:
    """L(z) by its definition: one whole forward pass over z and the text."""
    lead = wire.start + wire.encode(before.lstrip())
    tokens = torch.tensor(lead + ids, device=model.device)
    losses = torch.nn.functional.cross_entropy(
        model(tokens[None], use_cache=False).logits[0, :-1].float(), tokens[1:], reduction="none"
    )
    weights = [max(0.0, 1 - 0.2 * t) for t in range(100)]
    return sum(
        weight * float(loss) for weight, loss in zip(weights, losses[len(lead) + position - 1 :], strict=False)
    ) / sum(weights)


def direct_gain(model: Any, wire: Wire, ids: list[int], call: Candidate) -> float:
    befores = ("", wire.written(call, with_result=False), wire.written(call))
    nothing, bare, helped = (direct_loss(model, wire, ids, before, call.position) for before in befores)
    return min(nothing, bare) - helped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=SAMPLE)
    parser.add_argument("--texts", type=int, default=6)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    config = ToolformerConfig(k=4, m=4)
    loaded = models.load(ModelSpec(ModelConfig("HuggingFaceTB/SmolLM2-135M"), TargetConfig()))
    wire, (tool,) = Wire(loaded.tokenizer, config.markers), load_tools(config)
    seconds, count, worst, agreed = dict.fromkeys(("sampling", "filter", "direct_filter"), 0.0), 0, 0.0, 0
    with for_inference(loaded.model):
        annotator = Annotator(loaded.model, wire, [tool], config, 0)
        for text in read_texts(arguments.text, arguments.texts)[0]:
            ids, marks = wire.encode(text.text)[: config.max_text_tokens], [time.perf_counter()]
            calls, _ = annotator.candidates(annotator.proposers[0], ids, text, 0)
            marks.append(time.perf_counter())
            gains = annotator.filter.gains(ids, calls, tool.tau_f)
            marks.append(time.perf_counter())
            direct = {call: direct_gain(loaded.model, wire, ids, call) for call in calls}
            for name, start, end in zip(seconds, marks, [*marks[1:], time.perf_counter()], strict=True):
                seconds[name] += end - start
            count += len(calls)
            agreed += sum((gains.get(call, -1) >= tool.tau_f) == (gain >= tool.tau_f) for call, gain in direct.items())
            worst = max([worst, *(abs(gain - direct[call]) for call, gain in gains.items())])
    results = {
        "calls": count,
        "same_decisions": agreed,
        "largest_difference": worst,
        "seconds": {name: round(value, 1) for name, value in seconds.items()},
        "filter_speed_up": round(seconds["direct_filter"] / seconds["filter"], 2),
        # Both sides get the batched sampling, which favours the direct one.
        "annotation_speed_up": round(
            (seconds["sampling"] + seconds["direct_filter"]) / (seconds["sampling"] + seconds["filter"]), 2
        ),
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
