"""`convert` on a generated ToolBench file, against one ijson pass plus parsing each distinct tool list once."""

import argparse
import ast
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.common import isolated, peak_megabytes, report
from tooltune.data_prep.readers.toolbench import TOOLS_MARK
from tooltune.data_prep.synth.catalogue import Variant, entries, sentence
from tooltune.data_prep.synth.sets import toolbench_rows
from tooltune.trace import Trace, Turn

_BOILERPLATE = "Follow the task description, think, act, and finish when the task is done. " * 20
# Rows are shuffled within a window of this many, so that the steps of a trace stand far apart.
_WINDOW = 20_000


def _rows() -> Iterator[str]:
    """Traces of four steps, each with a tool list of its own and about 8 kB a row, as in the release."""
    rng = Random(0)
    variants = [[Variant(entry, rng) for _ in range(20)] for entry in entries()]
    for number in count():
        offered = [rng.choice(each) for each in rng.sample(variants, 10)]
        turns = [Turn("user", f"{sentence(offered[0].request(offered[0].values()), rng)} (case {number})")]
        for variant in offered[:3]:
            found = [{"id": rng.getrandbits(40), "title": variant.tool.description} for _ in range(13)]
            turns.append(Turn("assistant", calls=(variant.call(variant.values()),), thought="This tool comes next."))
            turns.append(Turn("tool", json.dumps({"error": "", "response": repr(found)})))
        for row in toolbench_rows(
            Trace("", tuple(each.tool for each in offered), (*turns, Turn("assistant", "Done.")))
        ):
            system = {"from": "system", "value": _BOILERPLATE + row["conversations"][0]["value"]}
            yield json.dumps({"id": row["id"], "conversations": [system, *row["conversations"][1:]]})


def generate(path: Path, rows: int) -> None:
    source = islice(_rows(), rows)
    separator = "[\n"
    with path.open("w", encoding="utf-8") as file:
        while window := list(islice(source, _WINDOW)):
            Random(0).shuffle(window)
            file.write(separator + ",\n".join(window))
            separator = ",\n"
        file.write("\n]\n")


def baseline(path: Path) -> float:
    import ijson

    started = time.perf_counter()
    seen = set()
    with path.open("rb") as file:
        for row in ijson.items(file, "item"):
            listed = row["conversations"][0]["value"].partition(TOOLS_MARK)[2]
            if (key := hash(listed)) not in seen:
                seen.add(key)
                ast.literal_eval(listed)
    return time.perf_counter() - started


def convert(path: Path) -> tuple[float, float, int]:
    """The seconds, the peak memory in megabytes, and the rows kept."""
    from tooltune.cli.main import main

    audit = path.with_name("report.json")
    started = time.perf_counter()
    assert main(["convert", str(path), "-o", str(path.with_name("out.jsonl")), "--report", str(audit)]) == 0
    return time.perf_counter() - started, peak_megabytes(), json.loads(audit.read_text())["kept"]


def measure(rows: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.json"
        isolated(generate, path, rows)
        floor = isolated(baseline, path)
        seconds, megabytes, kept = isolated(convert, path)
        sizes = {
            "rows": rows,
            "kept": kept,
            "gigabytes": round(path.stat().st_size / 1e9, 2),
            "peak_megabytes": round(megabytes),
        }
    return sizes | {
        "baseline_seconds": round(floor, 1),
        "seconds": round(seconds, 1),
        "ratio": round(seconds / floor, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=180_000)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    tenth = measure(arguments.rows // 10)
    whole = measure(arguments.rows)
    report({"tenth": tenth, "whole": whole, "growth": round(whole["seconds"] / tenth["seconds"], 1)}, arguments.output)


if __name__ == "__main__":
    main()
