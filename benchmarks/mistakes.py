"""Three ways to go on from an adapter, at equal computed tokens: more SFT, its own successes, and DPO.

All three learn from the same practice tasks, and are compared with the adapter on held-out ones. Repeat the command to
go on after a stop.
"""

import argparse
import math
from dataclasses import replace
from itertools import accumulate, takewhile
from pathlib import Path

import torch

import tooltune
from benchmarks.common import report, rounded
from tooltune.cli import recipes
from tooltune.cli.main import main as run_command
from tooltune.config import DataConfig, ModelConfig, SharingConfig, TargetConfig
from tooltune.data_prep.sources import resolve
from tooltune.envs.items import OWN_TASKS
from tooltune.envs.verdicts import Verdict, read_verdicts
from tooltune.evaluation.retention import NAME as RETENTION
from tooltune.evaluation.stats import ALL_ITEMS, compare
from tooltune.inference import adapters
from tooltune.inference.tokenizers import load_format
from tooltune.settings import merged
from tooltune.store.runs import Run, is_run
from tooltune.trace import Json
from tooltune.training.data.encode import Encoding, encode_sources
from tooltune.training.estimate import likely_updates


def updates_for(tokens: float, start: str, data: str, batch: int) -> int:
    """How many updates of SFT on this data come closest to so many computed tokens."""
    tokenizer, fmt = load_format(adapters.find(start, ModelConfig(), TargetConfig()))
    dataset = encode_sources(resolve(data), DataConfig(), Encoding(fmt, tokenizer, 4096), seed=0).dataset
    updates = likely_updates(dataset, batch, 0, SharingConfig(), torch.device("cpu"))
    epochs = (replace(updates, epoch=epoch) for epoch in range(math.ceil(tokens)))
    totals = accumulate(batch["update"].computed_tokens for epoch in epochs for batch in epoch)
    below = list(takewhile(lambda total: total < tokens, totals))
    is_closer_below = below and tokens - below[-1] < below[-1] / len(below) / 2
    return len(below) if is_closer_below else len(below) + 1


def train(folder: Path, start: str, dtype: str, settings: Json) -> Run:
    """Nothing is scored but retention, so an arm is its last update."""
    if not (is_run(folder) and Run.open(folder).record.status == "finished"):
        place = {"resume" if is_run(folder) else "output_dir": str(folder)}
        common = {"model": {"adapter": start, "dtype": dtype}, "eval": {"enabled": False, "retention": True}}
        common["data"] = {"replay": 0}  # The arms are compared at equal tokens of their own data.
        tooltune.train(**merged(settings, common), **place)
    return Run.open(folder)


def on_tasks(source: str, tasks: str, dtype: str, folder: Path) -> list[Verdict]:
    settings = {"model": {"dtype": dtype}, "eval": {"tasks": tasks, "limit": None}}
    run = Run.open(tooltune.evaluate(source, **settings, output_dir=str(folder)))
    record = next(each for each in reversed(run.record.evals) if each.benchmark == OWN_TASKS)
    return read_verdicts(run.eval_folder(record.name))


def describe(run: Run, before: list[Verdict], after: list[Verdict]) -> Json:
    change = compare(before, after)[ALL_ITEMS]
    checks = [each for each in run.record.evals if each.benchmark == RETENTION]
    return {
        "updates": run.record.best.update if run.record.best else 0,
        "computed_tokens": run.record.throughput["computed_tokens"],
        "passed": sum(verdict.strict for verdict in after),
        "failures_mended": dict(change.errors_mended),
        "failures_made": dict(change.errors_made),
        "paired_interval": rounded(change.interval),
        "retention": {each.name: {name: n.strict for name, n in each.categories.items()} for each in checks},
        "clear_losses": run.record.retention.to_json().get("losses") if run.record.retention else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", help="the run to go on from")
    parser.add_argument("--practice", required=True, help="tasks to learn from")
    parser.add_argument("--held-out", required=True, help="tasks to compare on")
    parser.add_argument("--folder", type=Path, default=Path("runs/mistakes"))
    parser.add_argument("--dtype", default="auto", help="as model.dtype")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    start = arguments.start
    folder = arguments.folder
    dtype = arguments.dtype
    successes = str(folder / "successes.jsonl")
    pairs = str(folder / "pairs.jsonl")
    before = on_tasks(start, arguments.held_out, dtype, folder / "start")
    options = ["--max-new-tokens", "128", "--dtype", dtype]
    if run_command(["sample", start, arguments.practice, "-o", successes, "--pairs", pairs, *options]):
        raise SystemExit(1)

    recipe = recipes.load(recipes.find("mistakes"))
    runs = {"dpo": train(folder / "dpo", start, dtype, merged(recipe, {"data": {"path": pairs}}))}
    results: Json = {"tasks": len(before), "start_passed": sum(verdict.strict for verdict in before)}
    tokens = runs["dpo"].record.throughput["computed_tokens"]
    trainer = {key: recipe["trainer"][key] for key in ("learning_rate", "per_device_train_batch_size")}
    for name, data in (("more-sft", arguments.practice), ("successes", successes)):
        updates = updates_for(tokens, start, data, trainer["per_device_train_batch_size"])
        settings = {"data": {"path": data}, "trainer": trainer | {"max_steps": updates}}
        runs[name] = train(folder / name, start, dtype, settings)
    after = {name: on_tasks(str(run.path), arguments.held_out, dtype, run.path) for name, run in runs.items()}
    for name, run in runs.items():
        results[name] = describe(run, before, after[name])
    for name in ("more-sft", "successes"):
        interval = compare(after["dpo"], after[name])[ALL_ITEMS].interval
        results[name]["paired_interval_over_dpo"] = rounded(interval)
    report(results, arguments.output)


if __name__ == "__main__":
    main()
