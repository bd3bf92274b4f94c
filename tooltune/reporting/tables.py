"""Tables for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tooltune.evaluation.stats import averages, wilson
from tooltune.store.records import VERDICT_KINDS, Counts, EvalRecord

MEASURE_LABELS = {
    "tool_name_accuracy": "tool-name accuracy",
    "argument_f1": "argument F1",
    "call_rate": "replies with a call",
    "all_attempts": "passed on every attempt",
}


def console() -> Console:
    """Prints text as it is. Into a file or a pipe, it writes wide lines."""
    shown = Console(markup=False, highlight=False, emoji=False)
    if not shown.is_terminal:
        shown.width = 160
    return shown


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    print(title)
    console().print(table)


def percent(rate: float) -> str:
    return f"{100 * rate:.1f}"


def interval(correct: int, total: int, attempts: int = 1) -> str:
    """A percentage with its 95% interval. Attempts at one task are alike, so more of them do not narrow it."""
    low, high = wilson(correct / attempts, total / attempts)
    return f"{percent(correct / total)} ({100 * low:.0f}–{100 * high:.0f})"


def points(difference: float, ends: Sequence[float]) -> str:
    """A difference of two rates in percentage points, with the ends of its interval."""
    low, high = ends
    return f"{100 * difference:+.1f} ({100 * low:+.0f} to {100 * high:+.0f})"


def describe_source(record: EvalRecord) -> str:
    """The benchmark and its split. Items that were trained on are not held out, so they are never headed so."""
    if record.seen:
        return f"{record.benchmark}, {'some' if record.unseen else 'all'} seen in training"
    return f"{record.benchmark}, {record.split} split"


def describe_items(record: EvalRecord) -> str:
    """Names the version, the split and the count, which every score must carry."""
    count = sum(counts.items for counts in record.categories.values())
    items = f"a fixed sample of {count} items" if record.sampled else f"{count} items"
    return f"{describe_source(record)}, {items}"


def prompting_notes(record: EvalRecord) -> list[str]:
    """How the model was asked, where that is not the default."""
    notes = []
    if record.guided != "off":
        notes.append(f"guided={record.guided}")
    if record.shots:
        notes.append(f"{record.shots}-shot")
    if record.prompt != "tooltune":
        notes.append(f"the {record.prompt}'s prompt")
    if record.user != "scripted":
        notes.append(f"{record.user} user")
    if record.judged:
        notes.append(f"{' and '.join(record.judged)} judged by {record.judge}")
    notes += [f"{counts.attempts} attempts each" for counts in record.categories.values() if counts.attempts > 1]
    return notes


def describe(record: EvalRecord) -> str:
    """The items that were scored, and how they were asked."""
    return ", ".join([describe_items(record), *prompting_notes(record)])


def model_label(record: EvalRecord) -> str:
    """What heads this evaluation's columns."""
    if record.variant:
        return record.variant
    if record.epoch is None:
        return "model"
    return "base" if record.epoch == 0 else f"epoch {record.epoch}"


def score_rows(records: Sequence[EvalRecord]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for evaluations of the same items."""
    header = ["category", "items"]
    header += [f"{model_label(record)} {kind}" for record in records for kind in VERDICT_KINDS]
    rows = []
    for category in records[0].categories:
        rows += _category_rows(category, [record.categories[category] for record in records])
    for label, (items, cells) in breakdown_rows(records).items():
        rows.append([label, str(items), *(text for cell in cells for text in ("", cell))])
    means = [averages(record.categories, kind) for record in records for kind in VERDICT_KINDS]
    rows += [[name, "", *(percent(mean[name]) for mean in means)] for name in means[0]]
    return header, rows


def category_label(category: str) -> str:
    return {"own": "exact call match", "tasks": "task passed"}.get(category, category)


def breakdown_rows(records: Sequence[EvalRecord]) -> dict[str, tuple[int, list[str]]]:
    """The rows under a score on the user's own items: by label, the number of items and a cell for each record."""
    found = [_breakdown(record) for record in records]
    items = {label: count for each in found for label, (count, _) in each.items()}
    return {label: (count, [each.get(label, (0, ""))[1] for each in found]) for label, count in items.items()}


def _breakdown(record: EvalRecord) -> dict[str, tuple[int, str]]:
    rows = {}
    tasks = record.categories.get("tasks")
    if tasks and tasks.calls_right is not None:
        rows["calls right"] = tasks.items, interval(tasks.calls_right, tasks.total, tasks.attempts)
        rows["unwanted writes (count)"] = tasks.items, str(tasks.unwanted_writes)
    if tasks and "rules" in record.judged:
        rows["broken rules (count)"] = tasks.items, str(sum((tasks.violations or {}).values()))
    if tasks and tasks.unjudged:
        rows["not judged (count)"] = tasks.items, str(tasks.unjudged)
    for label, part in (("seen in training", record.seen), ("not seen", record.unseen)):
        if part:
            rows[label] = part.items, interval(part.strict, part.total, part.attempts)
    return rows


def _category_rows(category: str, side_by_side: Sequence[Counts]) -> list[list[str]]:
    first = side_by_side[0]
    scores = [category_label(category), str(first.items)]
    for counts in side_by_side:
        scores += [percent(counts.rate("official")), interval(counts.strict, counts.total, counts.attempts)]
    rows = [scores]
    for measure, label in MEASURE_LABELS.items():
        if measure in first.measures:
            cells = [cell for counts in side_by_side for cell in (percent(counts.measures[measure]), "")]
            rows.append([label, "", *cells])
    return rows


def comparable(records: Sequence[EvalRecord]) -> dict[str, list[EvalRecord]]:
    """Groups the evaluations that can share a table, under its title."""
    groups: dict[tuple[str, str], list[EvalRecord]] = {}
    for record in records:
        groups.setdefault((describe(record), ", ".join(record.categories)), []).append(record)
    titles = [title for title, _ in groups]
    return {
        title if titles.count(title) == 1 else f"{title} ({categories})": group
        for (title, categories), group in groups.items()
    }


def show_scores(records: Sequence[EvalRecord]) -> None:
    """One table for each set of items, with the models side by side."""
    test_parts = [
        record.model_copy(update={"split": "test", "categories": record.test_part})
        for record in records
        if record.test_part
    ]
    for title, group in comparable([*records, *test_parts]).items():
        show_table(f"{title}. Percent correct, with 95% intervals.", *score_rows(group))
