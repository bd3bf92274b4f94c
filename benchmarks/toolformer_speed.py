"""Toolformer's batched filter against computing each loss on its own."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel

from benchmarks.common import report
from tooltune.config import ModelConfig, TargetConfig, ToolformerConfig
from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.model_setup import for_inference
from tooltune.toolformer.annotate import Annotator
from tooltune.toolformer.texts import SAMPLE, read_texts
from tooltune.toolformer.tools import load_tools
from tooltune.toolformer.wire import Candidate, Wire


@torch.no_grad()
def direct_loss(model: PreTrainedModel, wire: Wire, ids: list[int], before: str, position: int) -> float:
    """L(z) by its definition: one whole forward pass over z and the text."""
    lead = wire.start + wire.encode(before.lstrip())
    tokens = torch.tensor(lead + ids, device=model.device)
    logits = model(tokens[None], use_cache=False).logits[0, :-1].float()
    losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
    from_position = losses[len(lead) + position - 1 :].tolist()
    weights = [max(0.0, 1 - 0.2 * t) for t in range(100)]
    return sum(weight * loss for weight, loss in zip(weights, from_position, strict=False)) / sum(weights)


def direct_gain(model: PreTrainedModel, wire: Wire, ids: list[int], call: Candidate) -> float:
    befores = ("", wire.written(call, with_result=False), wire.written(call))
    nothing, bare, helped = (direct_loss(model, wire, ids, before, call.position) for before in befores)
    return min(nothing, bare) - helped


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=SAMPLE)
    parser.add_argument("--texts", type=int, default=6)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    config = ToolformerConfig(k=4, m=4)
    loaded = models.load(ModelSpec(ModelConfig("HuggingFaceTB/SmolLM2-135M"), TargetConfig()))
    wire = Wire(loaded.tokenizer, config.markers)
    (tool,) = load_tools(config)
    seconds = {"sampling": 0.0, "filter": 0.0, "direct_filter": 0.0}
    same_decisions = []
    differences = [0.0]
    with for_inference(loaded.model):
        annotator = Annotator(loaded.model, wire, [tool], config, 0)
        for text in read_texts(arguments.text, arguments.texts)[0]:
            ids = wire.encode(text.text)[: config.max_text_tokens]
            with _timed(seconds, "sampling"):
                calls, _ = annotator.candidates(annotator.proposers[0], ids, text, 0)
            with _timed(seconds, "filter"):
                gains = annotator.filter.gains(ids, calls, tool.tau_f)
            with _timed(seconds, "direct_filter"):
                direct = {call: direct_gain(loaded.model, wire, ids, call) for call in calls}
            same_decisions += [(gains.get(call, -1) >= tool.tau_f) == (direct[call] >= tool.tau_f) for call in calls]
            differences += [abs(gain - direct[call]) for call, gain in gains.items()]
    results = {
        "calls": len(same_decisions),
        "same_decisions": sum(same_decisions),
        "largest_difference": max(differences),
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
