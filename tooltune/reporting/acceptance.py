"""The acceptance report: how an export did on held-out tasks, beside its adapter and the starting model."""

from dataclasses import dataclass
from pathlib import Path

from tooltune.envs.verdicts import Verdict
from tooltune.utils.files import read_json, write_json

STARTING_MODEL = "starting model"
ADAPTER = "adapter"
_FOLDER = "acceptance"

Table = tuple[list[str], list[list[str]]]


@dataclass(frozen=True)
class AcceptanceReport:
    """`verdicts` are by who played, each in the order of the tasks. `export` is the name of the export's folder."""

    export: str
    # What the tasks are, such as "10 of the run's 40 held-out tasks". It names no file.
    tasks: str
    verdicts: dict[str, list[Verdict]]
    # Why the export was not written.
    refusal: str = ""

    def rates(self) -> Table:
        rows = []
        for player, verdicts in self.verdicts.items():
            passed = sum(verdict.strict for verdict in verdicts)
            writes = sum(verdict.unwanted_writes for verdict in verdicts)
            rows.append([player, f"{passed} of {len(verdicts)} ({passed / len(verdicts):.0%})", str(writes)])
        return ["Model", "Tasks passed", "Unwanted writes"], rows

    def changes(self, private: bool) -> Table:
        """The tasks whose verdicts differ. Ids hold file names, so unless it is `private`, a task is only numbered."""
        rows = []
        for number, verdicts in enumerate(zip(*self.verdicts.values(), strict=True), 1):
            outcomes = ["passed" if verdict.strict else str(verdict.error) for verdict in verdicts]
            if len(set(outcomes)) > 1:
                rows.append([verdicts[0].id if private else str(number), *outcomes])
        return ["Task", *self.verdicts], rows

    def lines(self) -> list[str]:
        """For the terminal."""
        changes = self.changes(private=True)
        changed = ["Verdicts that changed:", *_aligned(changes)] if changes[1] else ["No verdict changed."]
        return [f"Acceptance, on {self.tasks}, with the recorded tool results:", *_aligned(self.rates()), *changed]

    def save(self, run: Path) -> None:
        verdicts = {player: [verdict.to_json() for verdict in each] for player, each in self.verdicts.items()}
        content = {"export": self.export, "tasks": self.tasks, "verdicts": verdicts, "refusal": self.refusal}
        write_json(run / _FOLDER / f"{self.export}.json", content)


def saved_in(run: Path) -> list[AcceptanceReport]:
    """One report for each export of this run."""
    reports = []
    for saved in map(read_json, sorted((run / _FOLDER).glob("*.json"))):
        verdicts = {player: list(map(Verdict.from_json, rows)) for player, rows in saved["verdicts"].items()}
        reports.append(AcceptanceReport(saved["export"], saved["tasks"], verdicts, saved["refusal"]))
    return reports


def _aligned(table: Table) -> list[str]:
    header, rows = table
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
