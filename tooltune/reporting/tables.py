"""Tables for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tooltune.scoring.stats import averages, wilson
from tooltune.trace import Json

_MEASURES = {
    "tool_name_accuracy": "tool-name accuracy",
    "argument_f1": "argument F1",
    "call_rate": "replies with a call",
}


def console() -> Console:
    shown = Console(markup=False, highlight=False, emoji=False)
    shown.width = shown.width if shown.is_terminal else 160
    return shown


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    print(title)
    console().print(table)


def describe(record: Json) -> str:
    """Names the version, the split and the count, which every score must carry."""
    count = sum(counts["total"] for counts in record["categories"].values())
    notes = [
        f"{record['benchmark']}, {record['split']} split",
        f"{'a fixed sample of ' * record.get('sampled', False)}{count} items",
    ]
    notes += [f"guided={record['guided']}"] * (record["guided"] != "off") + [f"{record['shots']}-shot"] * bool(
        record["shots"]
    )
    return ", ".join(notes)


def model_label(record: Json) -> str:
    epoch = record.get("epoch")
    return record.get("variant") or {0: "base", None: "model"}.get(epoch, f"epoch {epoch}")


def interval(correct: int, total: int) -> str:
    low, high = wilson(correct, total)
    return f"{100 * correct / total:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def score_rows(records: Sequence[Json]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for evaluations of the same items."""
    header = [
        "category",
        "items",
        *(f"{model_label(record)} {kind}" for record in records for kind in ("official", "strict")),
    ]
    tallies = [record["categories"] for record in records]
    rows = []
    for name, counts in tallies[0].items():
        cells = [
            cell
            for each in tallies
            for cell in (
                f"{100 * each[name]['correct'] / each[name]['total']:.1f}",
                interval(each[name]["strict"], each[name]["total"]),
            )
        ]
        rows.append([name if name != "own" else "exact call match", str(counts["total"]), *cells])
        for key, label in _MEASURES.items():
            if key in counts:
                rows.append([label, "", *(cell for each in tallies for cell in (f"{100 * each[name][key]:.1f}", ""))])
    means = [averages(each, column) for each in tallies for column in ("correct", "strict")]
    return header, rows + [[name, "", *(f"{100 * mean[name]:.1f}" for mean in means)] for name in means[0]]


def comparable(records: Sequence[Json]) -> dict[str, list[Json]]:
    groups: dict[tuple[str, ...], list[Json]] = {}
    for record in records:
        groups.setdefault((describe(record), *record["categories"]), []).append(record)
    titles = [key[0] for key in groups]
    return {
        key[0] + (f" ({', '.join(key[1:])})" if titles.count(key[0]) > 1 else ""): group
        for key, group in groups.items()
    }


def show_scores(records: Sequence[Json]) -> None:
    parts = [each | {"split": "test", "categories": each["test_part"]} for each in records if each.get("test_part")]
    for title, group in comparable([*records, *parts]).items():
        show_table(f"{title}. Percent correct, with 95% intervals.", *score_rows(group))
