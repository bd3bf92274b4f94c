"""Exports runs as GGUFs, plays whole tasks with each in Ollama, and compares each with the last.

python -m benchmarks.in_ollama RUN [RUN ...] --tasks FILE [--output FILE]

Exports and scores are kept in the run folders, so a repeated command does only what is left.
"""

import argparse
from collections import Counter
from pathlib import Path

import tooltune
from benchmarks.common import report, rounded
from tooltune.envs.verdicts import Verdict, read_verdicts
from tooltune.evaluation.stats import ALL_ITEMS, compare
from tooltune.exporting import runtimes
from tooltune.store.runs import Run
from tooltune.trace import Json

CONTEXT = 8192


def play(run: Path, tasks: Path) -> list[Verdict]:
    """Greedy, with the tasks' recorded results. Ollama itself lays out the prompt and reads the calls."""
    export = run / "gguf"
    scores = run / f"ollama-{tasks.stem}"
    if not export.exists():
        tooltune.export(run, export, gguf="q8_0", check_runtimes=False)
    if not (scores.exists() and Run.open(scores).record.evals):
        with runtimes.ollama(export, CONTEXT) as ollama:
            endpoint = {"url": ollama.url, "model": runtimes.MODEL, "native_tools": True, "concurrency": 1}
            settings = {"tasks": str(tasks), "limit": None, "max_new_tokens": 192, "endpoint": endpoint}
            tooltune.evaluate(eval=settings, output_dir=str(scores))
    scored = Run.open(scores)
    return read_verdicts(scored.eval_folder(scored.record.evals[-1].name))


def describe(verdicts: list[Verdict], last: list[Verdict]) -> Json:
    return {
        "tasks": len(verdicts),
        "passed": sum(verdict.strict for verdict in verdicts),
        "failures": dict(Counter(verdict.error for verdict in verdicts if not verdict.strict)),
        "paired_gain_of_the_last": rounded(compare(verdicts, last)[ALL_ITEMS].interval),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--tasks", type=Path, required=True)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    played = [play(run, arguments.tasks) for run in arguments.runs]
    results = {run.name: describe(each, played[-1]) for run, each in zip(arguments.runs, played, strict=True)}
    report(results, arguments.output)


if __name__ == "__main__":
    main()
