"""One self-contained HTML page for one run or many."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import jinja2
from markupsafe import Markup

from tooltune.envs.verdicts import ERROR_KINDS, Verdict, read_verdicts
from tooltune.evaluation.stats import ALL_ITEMS, Comparison, averages, compare
from tooltune.reporting import acceptance, conversations, data_tables, retention, tables
from tooltune.reporting.charts import COLOURS, Line, line_chart
from tooltune.store.records import VERDICT_KINDS, EvalRecord, Stage, VerdictKind
from tooltune.store.runs import Run
from tooltune.trace import Json
from tooltune.utils.files import dumps, write_text

# With more columns than this, each is compared with the first only.
_ALL_PAIRS_UP_TO = 8
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


@dataclass(frozen=True)
class Column:
    """One evaluation of one run."""

    label: str
    record: EvalRecord
    verdicts: list[Verdict]
    # Its failures, and its conversations that passed.
    items: list[Json]

    @property
    def averages(self) -> dict[VerdictKind, dict[str, float]]:
        return {kind: averages(self.record.categories, kind) for kind in VERDICT_KINDS}


@dataclass(frozen=True)
class Section:
    """The evaluations on one split of one benchmark."""

    title: str
    columns: list[Column]

    @property
    def categories(self) -> list[str]:
        return list(dict.fromkeys(name for column in self.columns for name in column.record.categories))

    @property
    def average_names(self) -> list[str]:
        return list(dict.fromkeys(name for column in self.columns for name in column.averages["strict"]))

    def comparisons(self) -> list[tuple[Column, Column, dict[str, Comparison]]]:
        """Each pair of columns that have items in common."""
        pairs = list(combinations(self.columns, 2))
        if len(self.columns) > _ALL_PAIRS_UP_TO:
            pairs = [(self.columns[0], other) for other in self.columns[1:]]
        compared = [(first, second, compare(first.verdicts, second.verdicts)) for first, second in pairs]
        return [(first, second, found) for first, second, found in compared if found]

    def measures(self) -> dict[str, list[float | None]]:
        """What else was measured, such as argument F1, in each column."""
        found = [
            {key: value for counts in column.record.categories.values() for key, value in counts.measures.items()}
            for column in self.columns
        ]
        keys = [key for key in tables.MEASURE_LABELS if any(key in each for each in found)]
        return {key: [each.get(key) for each in found] for key in keys}

    def breakdown(self) -> dict[str, tuple[int, list[str]]]:
        return tables.breakdown_rows([column.record for column in self.columns])

    def broken_rules(self) -> list[tuple[Column, str, list[tuple[str, int]]]]:
        """Each rule that a column breaks, with the items and turns."""
        return [(column, *each) for column in self.columns for each in conversations.broken_rules(column.items).items()]

    def errors(self) -> dict[str, list[int]]:
        """For each kind of error that was made, its count in each column."""
        counts = {kind: [column.record.errors[kind] for column in self.columns] for kind in ERROR_KINDS}
        return {kind: each for kind, each in counts.items() if any(each)}


def write(runs: Sequence[Run], path: Path) -> None:
    """Writes the report on these runs."""
    named = list(zip(_names(runs), runs, strict=True))
    reports = [run.data_report for run in runs]
    summaries = [data_tables.data_summary(report) if report else "" for report in reports]
    page = _TEMPLATES.get_template("report.jinja").render(
        runs=[(name, run.record, summary) for (name, run), summary in zip(named, summaries, strict=True)],
        toolformer=[tool for report in reports for tool in report.get("tools", {}).items()],
        curves=_curves(named),
        sections=_sections(named),
        acceptance=[(name, report) for name, run in named for report in acceptance.saved_in(run.path)],
        colours=COLOURS,
        all_items=ALL_ITEMS,
        tables=tables,
        retention=retention,
        dumps=dumps,
    )
    write_text(path, page)


def _names(runs: Sequence[Run]) -> list[str]:
    """The folders' own names, unless two are the same."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def _sections(named: Sequence[tuple[str, Run]]) -> list[Section]:
    groups: dict[str, list[Column]] = {}
    for name, run in named:
        for record in _shown_evals(run):
            column = _column(name if len(named) > 1 else "", run, record)
            groups.setdefault(tables.describe_source(record), []).append(column)
    return [Section(title, columns) for title, columns in groups.items()]


def _shown_evals(run: Run) -> list[EvalRecord]:
    """The other epochs show in the curve."""
    return [each for each in run.record.evals if each.stage is not Stage.EPOCH or each.epoch in run.record.key_epochs]


def _column(run_name: str, run: Run, record: EvalRecord) -> Column:
    subject = run.record.subject
    model = subject.name if subject and subject.endpoint else tables.model_label(record)
    label = ", ".join(filter(None, [run_name, model, *tables.prompting_notes(record)]))
    folder = run.eval_folder(record.name)
    return Column(label, record, read_verdicts(folder), conversations.listed_items(folder))


def _curves(named: Sequence[tuple[str, Run]]) -> dict[str, Markup]:
    losses: dict[str, Line] = {}
    scores: dict[str, Line] = {}
    for name, run in named:
        if run.record.history:
            losses[name] = [(point.update, point.loss) for point in run.record.history]
        for record in run.record.evals:
            if record.stage is Stage.EPOCH:
                line = scores.setdefault(f"{name}: {record.benchmark} {record.split}", [])
                line.append((record.epoch or 0, 100 * record.score))
    curves = {}
    if losses:
        curves["Training loss"] = line_chart(losses, "step")
    if scores:
        curves["Mean strict score (%)"] = line_chart(scores, "epoch", top=100)
    return curves
