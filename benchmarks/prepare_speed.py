"""The CPU time from a file to tokens with a cold cache: against `convert`, and as a trace grows longer.

It also times tokenising alone, without each of its shortcuts in turn.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.common import MODEL, isolated, report
from benchmarks.convert_speed import generate
from tooltune.cli.main import main as command
from tooltune.data_prep.synth.calculator import TOOLS
from tooltune.trace import Call, Json, Trace, Turn


def convert(path: Path) -> Json:
    import tooltune.cli.data  # noqa: F401  Neither side's time includes its imports.

    started = time.process_time()
    assert command(["convert", str(path), "-o", str(path.with_name("out.jsonl"))]) == 0
    return {"cpu_seconds": round(time.process_time() - started, 2)}


def prepare(paths: list[Path], decontaminate: bool) -> list[Json]:
    """All that `train` does between loading the tokenizer and loading the model, for each file in turn."""
    from tooltune.config import DataConfig, ModelConfig, TargetConfig
    from tooltune.data_prep.sources import resolve
    from tooltune.envs.bfcl import download
    from tooltune.inference.adapters import ModelSpec
    from tooltune.inference.tokenizers import load_format
    from tooltune.training.data import preview
    from tooltune.training.data.encode import Encoding, encode_sources

    tokenizer, fmt = load_format(ModelSpec(ModelConfig(MODEL), TargetConfig()))
    bfcl = str(download.wheel())
    options = DataConfig(decontaminate=decontaminate)
    results = []
    for path in paths:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TOOLTUNE_CACHE"] = cache
            started, wall = time.process_time(), time.perf_counter()
            data = encode_sources(resolve(path), options, Encoding(fmt, tokenizer, max_length=2**20), 0, bfcl)
            figures = preview.token_figures(data.dataset)
            seconds = {
                "cpu_seconds": round(time.process_time() - started, 4),
                "seconds": round(time.perf_counter() - wall, 4),
            }
        results.append(seconds | {"steps": data.report["steps"], "tokens": figures["distinct"]})
    return results


def shortcuts(path: Path) -> Json:
    """Seconds on the clock."""
    from tooltune.config import ModelConfig, TargetConfig
    from tooltune.data_prep.pipeline import traces_at
    from tooltune.inference.adapters import ModelSpec
    from tooltune.inference.tokenizers import load_format
    from tooltune.training.data import pieces, render, tokenize

    tokenizer, fmt = load_format(ModelSpec(ModelConfig(MODEL), TargetConfig()))
    traces = traces_at(path)

    def seconds() -> float:
        started = time.perf_counter()
        sum(map(len, tokenize.tokenise(traces, fmt, tokenizer)))
        return round(time.perf_counter() - started, 1)

    arms = {
        "rendering each step": patch.object(render, "learn_cutting", lambda _: None),
        "tokenising whole prompts": patch.object(pieces, "_safe_breaks", lambda *_: []),
        "with all": nullcontext(),
    }
    results: Json = {"traces": len(traces)}
    with tempfile.TemporaryDirectory() as caches:
        for name, change in arms.items():
            os.environ["TOOLTUNE_CACHE"] = str(Path(caches, name))
            with change:
                results[name] = seconds()
        return results | {"with a warm cache": seconds()}


def long_trace(steps: int, folder: Path) -> Path:
    turns = [Turn("user", "Add up the numbers from 1 on, one at a time, until I tell you to stop.")]
    for number in range(steps):
        total = number * (number + 1) // 2
        turns.append(Turn("assistant", calls=(Call("add", {"a": total, "b": number + 1}),)))
        turns.append(Turn("tool", json.dumps({"sum": total + number + 1, "note": f"Addition number {number}. " * 10})))
    path = folder / f"{steps}.jsonl"
    path.write_text(json.dumps(Trace("long", tuple(TOOLS), tuple(turns)).to_json()) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=18_000)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        isolated(generate, rows := folder / "rows.json", arguments.rows)
        converted = isolated(convert, rows)
        (prepared,) = isolated(prepare, [rows], True)
        tokenising = isolated(shortcuts, rows)
        # Without BFCL's index, whose fixed cost would hide the growth. The first pair warms the process up.
        _, _, *runs = isolated(prepare, [long_trace(40, folder), long_trace(400, folder)] * 6, False)
    short, long = (median(run["cpu_seconds"] for run in runs[start::2]) for start in (0, 1))
    results = {
        "toolbench": {
            "rows": arguments.rows,
            "convert": converted,
            "prepare": prepared,
            "ratio": round(prepared["cpu_seconds"] / converted["cpu_seconds"], 2),
        },
        "tokenising_seconds": tokenising,
        "one_trace": {
            "cpu_seconds_of_40_steps": short,
            "cpu_seconds_of_400_steps": long,
            "ratio": round(long / short, 1),
        },
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
