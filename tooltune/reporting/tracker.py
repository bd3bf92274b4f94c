"""Experiment tracking. The default sends nothing anywhere."""

import dataclasses
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tooltune.config import Config
from tooltune.errors import UsageError, first_line, require_extra
from tooltune.files import dumps, read_journal
from tooltune.runs import Run
from tooltune.trace import Json


class Tracker:
    def step(self, figures: Json) -> None: ...

    def evaluation(self, record: Json) -> None: ...

    def adapter(self, folder: Path) -> None: ...


class _Wandb(Tracker):
    def __init__(self, wandb: Any, session: Any, run: Run) -> None:
        self._wandb, self._session, self._run = wandb, session, run
        session.define_metric("*", step_metric="step")

    def step(self, figures: Json) -> None:
        self._session.log({key if key == "step" else f"train/{key}": value for key, value in figures.items()})

    def evaluation(self, record: Json) -> None:
        prefix = record["split"] if "epoch-" in record["name"] else record["name"]  # Epochs make one curve.
        figures: Json = {"step": record["step"] or 0}
        errors: Counter[str] = Counter()
        for name, counts in record["categories"].items():
            figures[f"{prefix}/{name}/official"] = counts["correct"] / counts["total"]
            figures[f"{prefix}/{name}/strict"] = counts["strict"] / counts["total"]
            errors.update(counts["errors"])
        columns = ["id", "error", "question", "expected", "output"]
        failures = read_journal(self._run.eval_folder(record["name"]) / "failures.jsonl")
        rows = [[dumps(row[key]) if key == "expected" else row[key] for key in columns] for row in failures]
        figures |= {f"{prefix}/errors/{kind}": count for kind, count in errors.items()}
        self._session.log(figures | {f"{prefix}/failures": self._wandb.Table(columns=columns, data=rows)})

    def adapter(self, folder: Path) -> None:
        self._session.log_artifact(str(folder), name=f"adapter-{self._session.id}", type="model")


@contextmanager
def tracking(config: Config, run: Run, main: bool) -> Iterator[Tracker]:
    """One W&B run for each run folder, finished here so that the next job of a sweep gets its own."""
    if config.tracker.name == "none" or not main:
        yield Tracker()
        return
    require_extra("wandb", "wandb")
    import wandb

    run.metrics.setdefault("wandb_id", secrets.token_hex(4))
    run.save()
    options = config.tracker
    try:
        session = wandb.init(
            id=run.metrics["wandb_id"],
            resume="allow",
            project=options.project,
            entity=options.entity,
            group=options.group,
            name="/".join(run.path.parts[-2 if options.group else -1 :]),
            dir=run.path,
            config=dataclasses.asdict(config),
        )
    except wandb.Error as error:
        raise UsageError(
            f"W&B did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    failed = True
    try:
        yield _Wandb(wandb, session, run)
        failed = False
    finally:
        session.finish(exit_code=int(failed))
