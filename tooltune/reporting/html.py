"""One self-contained HTML page for one run or many."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import jinja2

from tooltune.files import dumps, read_journal, read_json, write_text
from tooltune.reporting import data_tables, tables
from tooltune.reporting.charts import COLOURS, line_chart
from tooltune.runs import Run
from tooltune.scoring.items import ERROR_KINDS
from tooltune.scoring.stats import averages, error_counts, mean_score, paired_difference
from tooltune.trace import Json

# With more columns than this, each is compared with the first only.
_ALL_PAIRS_UP_TO = 8


@dataclass(frozen=True)
class Column:
    """One evaluation of one run."""

    label: str
    record: Json
    verdicts: dict[str, Json]
    failures: list[Json]

    @property
    def errors(self) -> Counter[str]:
        return error_counts(self.record["categories"])


def _names(runs: Sequence[Run]) -> list[str]:
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def _columns(name: str, run: Run) -> list[Column]:
    """Of the hook's evaluations, the base model's and the best epoch's. The others show in the curve."""
    columns = []
    for record in run.evals:
        if "epoch-" in record["name"] and record["epoch"] not in (0, run.metrics.get("best", {}).get("epoch")):
            continue
        folder = run.eval_folder(record["name"])
        notes = [f"guided={record['guided']}"] * (record["guided"] != "off") + [f"{record['shots']}-shot"] * bool(
            record["shots"]
        )
        label = ", ".join(filter(None, [name, tables.model_label(record), *notes]))
        verdicts = {row["id"]: row for row in read_journal(folder / "verdicts.jsonl")}
        columns.append(Column(label, record, verdicts, read_journal(folder / "failures.jsonl")))
    return columns


def differences(first: Column, second: Column) -> dict[str, tuple[int, float, float, float]]:
    """By category, and pooled: the items that both scored, and the paired difference in strict score."""
    shared = [key for key in first.verdicts if key in second.verdicts]
    parts = {
        name: [key for key in shared if first.verdicts[key]["category"] == name] for name in first.record["categories"]
    }
    return {
        name: (
            len(keys),
            *paired_difference(*([each.verdicts[key]["strict"] for key in keys] for each in (first, second))),
        )
        for name, keys in (parts | {"all items": shared}).items()
        if keys
    }


def _section(title: str, columns: list[Column]) -> Json:
    pairs = (
        combinations(columns, 2) if len(columns) <= _ALL_PAIRS_UP_TO else ((columns[0], other) for other in columns[1:])
    )
    compared = [(first.label, second.label, found) for first, second in pairs if (found := differences(first, second))]
    means = [
        {kind: averages(column.record["categories"], kind) for kind in ("correct", "strict")} for column in columns
    ]
    errors = [column.errors for column in columns]
    return {
        "title": title,
        "columns": columns,
        "categories": list(dict.fromkeys(name for column in columns for name in column.record["categories"])),
        "averages": list(dict.fromkeys(name for mean in means for name in mean["strict"])),
        "means": means,
        "pairs": compared,
        "errors": {kind: [each[kind] for each in errors] for kind in ERROR_KINDS if any(each[kind] for each in errors)},
        "most_errors": max([1, *(count for each in errors for count in each.values())]),
    }


def _curves(names: list[str], runs: Sequence[Run]) -> Json:
    losses: dict[str, list[tuple[float, float]]] = {}
    scores: dict[str, list[tuple[float, float]]] = {}
    for name, run in zip(names, runs, strict=True):
        if history := run.metrics.get("history"):
            losses[name] = [(row["step"], row["loss"]) for row in history]
        for record in (record for record in run.evals if "epoch-" in record["name"]):
            line = scores.setdefault(f"{name}: {record['benchmark']} {record['split']}", [])
            line.append((record["epoch"], 100 * mean_score(record["categories"])))
    return {
        "Training loss": losses and line_chart(losses, "step"),
        "Mean strict score (%)": scores and line_chart(scores, "epoch", 100),
    }


def write(runs: Sequence[Run], path: Path) -> None:
    names = _names(runs)
    groups: dict[str, list[Column]] = {}
    for name, run in zip(names, runs, strict=True):
        for column in _columns(name if len(runs) > 1 else "", run):
            groups.setdefault(f"{column.record['benchmark']}, {column.record['split']} split", []).append(column)
    reports: list[Json] = [read_json(file) if (file := run.path / "data_report.json").exists() else {} for run in runs]
    data = [data_tables.data_summary(report) if report else "" for report in reports]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("report.jinja").render(
        runs=list(zip(names, (run.metrics for run in runs), data, strict=True)),
        toolformer=[tool for report in reports for tool in report.get("tools", {}).items()],
        curves=_curves(names, runs),
        sections=[_section(title, columns) for title, columns in groups.items()],
        colours=COLOURS,
        interval=tables.interval,
        dumps=dumps,
    )
    write_text(path, page)
