"""The end of a sweep: a ranked table and one report."""

from pathlib import Path

from tooltune.errors import RunError
from tooltune.files import read_json, write_json
from tooltune.reporting import html, tables
from tooltune.runs import Run


def record(folder: Path, overrides: list[str], score: float | None, failure: str | None) -> None:
    """In a file, because a launcher may run the job on another machine."""
    settings = [override.lstrip("+") for override in overrides]
    write_json(folder / "job.json", {"overrides": settings, "score": score, "failure": failure})


def runs_in(folder: Path) -> list[Run]:
    found = sorted(
        (file.parent for file in folder.glob("*/metrics.json")), key=lambda path: (len(path.name), path.name)
    )
    return [Run.open(path) for path in found]


def finish(folder: Path) -> None:
    jobs = {file.parent: read_json(file) for file in sorted(folder.glob("*/job.json"))}
    common = set.intersection(*(set(job["overrides"]) for job in jobs.values())) if jobs else set()
    ranked = sorted(jobs.items(), key=lambda pair: (pair[1]["failure"] is not None, -(pair[1]["score"] or 0)))
    rows = [
        [
            rank,
            path,
            "" if job["score"] is None else f"{100 * job['score']:.1f}",
            " ".join(override for override in job["overrides"] if override not in common),
            f"failed: {job['failure']}" if job["failure"] else "finished",
        ]
        for rank, (path, job) in enumerate(ranked, 1)
    ]
    runs = runs_in(folder)
    scored_on = "; ".join(dict.fromkeys(tables.describe(run.evals[0]) for run in runs if run.evals)) or "not scored"
    header = ["rank", "run", "score", "settings", "result"]
    tables.show_table(f"The sweep, by mean strict score ({scored_on}):", header, rows)
    if runs:
        html.write(runs, folder / "report.html")
        print(f"Report: {folder / 'report.html'}")
    if failed := [(path, job["failure"]) for path, job in ranked if job["failure"]]:
        raise RunError(f"{len(failed)} of {len(jobs)} jobs failed. {failed[0][0]}: {failed[0][1]}")
