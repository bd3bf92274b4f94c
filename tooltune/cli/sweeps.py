"""The end of a sweep: a ranked table and one report."""

from dataclasses import asdict, dataclass
from pathlib import Path

from tooltune.errors import RunError
from tooltune.reporting import html, tables
from tooltune.store.runs import runs_in
from tooltune.utils.files import read_json, write_json


@dataclass(frozen=True)
class Outcome:
    """How one job ended. It goes through a file, because a launcher may run the job on another machine."""

    overrides: list[str]
    score: float | None = None
    failure: str | None = None

    def save(self, folder: Path) -> None:
        write_json(folder / "job.json", asdict(self))


def finish(folder: Path) -> None:
    """Ranks the jobs and writes the report. Raises `RunError` afterwards if any job failed."""
    jobs = [(file.parent, Outcome(**read_json(file))) for file in sorted(folder.glob("*/job.json"))]
    jobs.sort(key=lambda job: (job[1].failure is not None, -(job[1].score or 0)))
    runs = runs_in(folder)
    benchmarks = dict.fromkeys(tables.describe(run.record.evals[0]) for run in runs if run.record.evals)
    title = f"The sweep, by mean strict score ({'; '.join(benchmarks) or 'not scored'}):"
    tables.show_table(title, ["rank", "run", "score", "settings", "result"], _rows(jobs))
    if runs:
        html.write(runs, folder / "report.html")
        print(f"Report: {folder / 'report.html'}")
    if failed := [f"{path}: {outcome.failure}" for path, outcome in jobs if outcome.failure]:
        raise RunError(f"{len(failed)} of {len(jobs)} jobs failed. {failed[0]}")


def _rows(jobs: list[tuple[Path, Outcome]]) -> list[list[object]]:
    rows: list[list[object]] = []
    for rank, (path, outcome) in enumerate(jobs, 1):
        score = "" if outcome.score is None else tables.percent(outcome.score)
        differing = [word for word in outcome.overrides if any(word not in other.overrides for _, other in jobs)]
        result = f"failed: {outcome.failure}" if outcome.failure else "finished"
        rows.append([rank, path, score, " ".join(differing), result])
    return rows
