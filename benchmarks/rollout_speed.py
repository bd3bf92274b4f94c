"""Whole tasks with the cache of earlier steps and shared prefixes, against running each step's whole prompt again."""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.common import report
from tooltune.config import ModelConfig, TargetConfig
from tooltune.data_prep.pipeline import tasks_at
from tooltune.envs.rollout import Prompting, rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.inference import adapters, models
from tooltune.inference.local import LocalPolicy
from tooltune.inference.model_setup import for_inference
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Request, Sampling
from tooltune.trace import Reply

_SAMPLING = Sampling(max_new_tokens=128)
_BATCH_SIZE = 32


class _Recording(LocalPolicy):
    """Keeps each round's requests, and the text that each got."""

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded, _BATCH_SIZE)
        self.rounds: list[Sequence[Request]] = []
        self.texts: list[str] = []

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        replies = dict(super().replies(requests))
        self.rounds.append(requests)
        self.texts += [replies[index].text for index in range(len(requests))]
        return iter(replies.items())


def whole_prompts(loaded: LoadedModel, requests: Sequence[Request]) -> list[str]:
    """One round by `transformers.generate`, as one batch."""
    prompts = [loaded.encode(loaded.fmt.prompt(request.tools, request.turns)) for request in requests]
    width = max(map(len, prompts))
    ids = torch.tensor([[loaded.stops[0]] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = loaded.model.generate(
        input_ids=ids.to(loaded.model.device),
        attention_mask=mask.to(loaded.model.device),
        max_new_tokens=_SAMPLING.max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=loaded.stops,
        pad_token_id=loaded.stops[0],
    )
    return [loaded.decode([token for token in row if token not in loaded.stops]) for row in output[:, width:].tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run or an adapter")
    parser.add_argument("--tasks", default="data/helpdesk/tasks.jsonl")
    parser.add_argument("--limit", type=int, help="a fixed sample of so many tasks")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    loaded = models.load(adapters.find(arguments.run, ModelConfig(), TargetConfig()))
    tasks = own_tasks(tasks_at(arguments.tasks, None), None, arguments.limit)

    # Both sides get the same weights and kernels, and the baseline is given exactly the steps that ours took.
    with for_inference(loaded.model):
        policy = _Recording(loaded)
        started = time.perf_counter()
        list(rollout(policy, tasks.tasks, 1, tasks.max_steps, Prompting(_SAMPLING), at_once=_BATCH_SIZE))
        ours = time.perf_counter() - started
        started = time.perf_counter()
        texts = [text for requests in policy.rounds for text in whole_prompts(loaded, requests)]
        baseline = time.perf_counter() - started

    results = {
        "model": loaded.model.config.name_or_path,
        "tasks": len(tasks.tasks),
        "steps": len(texts),
        "same_outputs": sum(one == other for one, other in zip(texts, policy.texts, strict=True)),
        "seconds": round(ours, 1),
        "whole_prompt_seconds": round(baseline, 1),
        "speed_up": round(baseline / ours, 2),
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
