"""Local evaluation against transformers.generate at its best, and the cost of guidance for each token."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch

from benchmarks.common import report
from tooltune.config import ModelConfig, TargetConfig
from tooltune.envs import bfcl
from tooltune.formats.grammar import Constraint
from tooltune.inference import adapters, models
from tooltune.inference.local import LocalPolicy
from tooltune.inference.model_setup import for_inference
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Request, Sampling

T = TypeVar("T")
BATCH_SIZE = 32


def stock(loaded: LoadedModel, requests: list[Request]) -> list[str]:
    """With merged weights, and with sorted batches of the same size as ours."""
    model = loaded.model.merge_and_unload()
    prompts = [loaded.encode(loaded.fmt.prompt(request.tools, request.turns)) for request in requests]
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    texts = [""] * len(prompts)
    for start in range(0, len(order), BATCH_SIZE):
        batch = order[start : start + BATCH_SIZE]
        rows = {"input_ids": [prompts[index] for index in batch]}
        inputs = loaded.tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        limit = requests[0].sampling.max_new_tokens
        with torch.inference_mode():
            output = model.generate(**inputs, max_new_tokens=limit, do_sample=False, eos_token_id=loaded.stops)
        for index, ids in zip(batch, output[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
            end = next((place for place, token in enumerate(ids) if token in loaded.stops), None)
            texts[index] = loaded.decode(ids[:end])
    return texts


def ours(loaded: LoadedModel, requests: list[Request]) -> list[str]:
    with for_inference(loaded.model):
        return [reply.text for _, reply in sorted(LocalPolicy(loaded, BATCH_SIZE).replies(requests))]


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    seconds = 0.0

    def around(self, function: Callable[..., T]) -> Callable[..., T]:
        def timed(*arguments: object) -> T:
            started = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def guidance_cost(loaded: LoadedModel, requests: list[Request]) -> float:
    """Seconds spent compiling grammars and choosing tokens, over all the other seconds of decoding, prefill apart."""
    policy = LocalPolicy(loaded)
    compiling = Stopwatch()
    choosing = Stopwatch()
    rows = [compiling.around(policy.row)(replace(request, constraint=Constraint())) for request in requests]
    for row in rows:
        row.choose = choosing.around(row.choose)
    with for_inference(loaded.model):
        stream = policy.run(rows)
        next(stream)
        started = time.perf_counter()
        for _ in stream:
            pass
        decoding = time.perf_counter() - started - choosing.seconds
    return (compiling.seconds + choosing.seconds) / decoding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder or an adapter")
    parser.add_argument("--items", type=int, default=96)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    loaded = models.load(adapters.find(arguments.run, ModelConfig(), TargetConfig()))
    items = bfcl.load(None).benchmark("python", "dev", None).items
    items = items[:: max(1, len(items) // arguments.items)][: arguments.items]
    requests = [Request(item.tools, item.turns, sampling=Sampling(arguments.max_new_tokens)) for item in items]
    loaded.guide.matcher((), Constraint())  # The tokenizer's tables are built once for a model.
    costs = [guidance_cost(loaded, requests[start::12][:16]) for start in range(3)]
    our_time = Stopwatch()
    stock_time = Stopwatch()
    our_texts = our_time.around(ours)(loaded, requests)
    stock_texts = stock_time.around(stock)(loaded, requests)  # Last, since it merges the adapter for good.
    results = {
        "items": len(requests),
        "seconds": {"ours": round(our_time.seconds, 1), "stock": round(stock_time.seconds, 1)},
        "speed_up": round(stock_time.seconds / our_time.seconds, 2),
        "same_outputs": sum(map(str.__eq__, our_texts, stock_texts)),
        "guidance_adds": round(median(costs), 4),
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
