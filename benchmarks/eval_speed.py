"""Local evaluation against transformers.generate in batches of 16, and the cost of guidance for each token."""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.common import report
from tooltune.config import ModelConfig, TargetConfig
from tooltune.formats.grammar import Constraint
from tooltune.generation import adapters, models
from tooltune.generation.inference import for_inference
from tooltune.generation.local import LocalGenerator
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Request
from tooltune.scoring import bfcl


def stock(loaded: LoadedModel, requests: list[Request], limit: int) -> list[str]:
    texts, tokenizer = [], loaded.tokenizer
    for start in range(0, len(requests), 16):
        prompts = [loaded.fmt.prompt(request.tools, request.turns) for request in requests[start : start + 16]]
        inputs = tokenizer(prompts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        with torch.inference_mode():
            output = loaded.model.generate(
                **inputs.to(loaded.model.device), max_new_tokens=limit, do_sample=False, eos_token_id=loaded.stops
            )
        for ids in output[:, inputs.input_ids.shape[1] :].tolist():
            texts.append(loaded.decode(ids[: next((n for n, token in enumerate(ids) if token in loaded.stops), None)]))
    return texts


def ours(loaded: LoadedModel, requests: list[Request], limit: int) -> list[str]:
    with for_inference(loaded.model):
        return [reply.text for _, reply in sorted(LocalGenerator(loaded, limit).replies(requests))]


def guidance_cost(loaded: LoadedModel, requests: list[Request], limit: int) -> float:
    """Seconds spent compiling grammars and choosing tokens, over all the other seconds of decoding, prefill apart."""
    generator, spent = LocalGenerator(loaded, limit), [0.0]

    def timed(function: Any) -> Any:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            spent[0] += time.perf_counter() - started
            return result

        return run

    rows = [timed(generator.row)(replace(request, constraint=Constraint())) for request in requests]
    compiling = spent[0]
    for row in rows:
        row.choose = timed(row.choose)
    with for_inference(loaded.model):
        stream = generator.run(rows)
        next(stream)
        started = time.perf_counter()
        for _ in stream:
            pass
        return spent[0] / (time.perf_counter() - started - (spent[0] - compiling))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder or an adapter")
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    loaded = models.load(adapters.find(arguments.run, ModelConfig(), TargetConfig()))
    items = bfcl.load(None).benchmark("python", "dev", None).items
    items = items[:: max(1, len(items) // arguments.items)][: arguments.items]
    requests, texts, seconds = [Request(item.tools, item.turns) for item in items], {}, {}
    for function in (ours, stock):
        started = time.perf_counter()
        texts[function] = function(loaded, requests, arguments.max_new_tokens)
        seconds[function.__name__] = round(time.perf_counter() - started, 1)
    loaded.guide.matcher((), Constraint())  # The tokenizer's tables are built once for a model.
    costs = [guidance_cost(loaded, requests[start::12][:16], arguments.max_new_tokens) for start in range(3)]
    results = {
        "items": len(requests),
        "seconds": seconds,
        "speed_up": round(seconds["stock"] / seconds["ours"], 2),
        "same_outputs": sum(map(str.__eq__, texts[ours], texts[stock])),
        "guidance_adds": round(median(costs), 4),
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
