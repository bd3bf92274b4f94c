"""Experiment tracking. The default sends nothing anywhere."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tooltune.config import TrackerConfig
from tooltune.errors import UsageError, first_line, require_extra
from tooltune.store.records import VERDICT_KINDS, EvalRecord, LossPoint, Stage
from tooltune.store.runs import Run
from tooltune.trace import Json
from tooltune.utils.files import dumps, read_journal

if TYPE_CHECKING:
    import wandb


class Tracker:
    """Is told of each loss, each evaluation and the finished adapter. This one does nothing with them."""

    def loss(self, point: LossPoint, throughput: dict[str, float]) -> None: ...

    def evaluation(self, record: EvalRecord) -> None: ...

    def adapter(self, folder: Path) -> None: ...


class _Wandb(Tracker):
    def __init__(self, session: "wandb.Run", run: Run) -> None:
        self._session = session
        self._run = run
        session.define_metric("*", step_metric="step")

    def loss(self, point: LossPoint, throughput: dict[str, float]) -> None:
        figures = {"epoch": point.epoch, "loss": point.loss, "learning_rate": point.learning_rate, **throughput}
        self._session.log({"step": point.update} | {f"train/{key}": value for key, value in figures.items()})

    def evaluation(self, record: EvalRecord) -> None:
        prefix = record.split if record.stage is Stage.EPOCH else record.name  # Epochs make one curve.
        figures: Json = {"step": record.update or 0}
        for category, counts in record.categories.items():
            for kind in VERDICT_KINDS:
                figures[f"{prefix}/{category}/{kind}"] = counts.rate(kind)
        if record.stage is Stage.EPOCH and record.name.startswith(("tasks-", "multi-turn-")):
            prefix += "/episodes"  # Single steps of the same split have errors and failures too.
        for error, count in record.errors.items():
            figures[f"{prefix}/errors/{error}"] = count
        figures[f"{prefix}/failures"] = self._failures(record)
        self._session.log(figures)

    def _failures(self, record: EvalRecord) -> "wandb.Table":
        import wandb

        failures = read_journal(self._run.eval_folder(record.name) / "failures.jsonl")
        rows = [[row["id"], row["error"], row["question"], dumps(row["expected"]), row["output"]] for row in failures]
        return wandb.Table(columns=["id", "error", "question", "expected", "output"], data=rows)

    def adapter(self, folder: Path) -> None:
        self._session.log_artifact(str(folder), name=f"adapter-{self._session.id}", type="model")


@contextmanager
def tracking(config: TrackerConfig, settings: Json, run: Run, main: bool) -> Iterator[Tracker]:
    """One W&B run for each run folder, finished here so that the next job of a sweep gets its own."""
    if config.name == "none" or not main:
        yield Tracker()
        return
    session = _start_wandb(config, settings, run)
    exit_code = 1
    try:
        yield _Wandb(session, run)
        exit_code = 0
    finally:
        session.finish(exit_code=exit_code)


def _start_wandb(config: TrackerConfig, settings: Json, run: Run) -> "wandb.Run":
    require_extra("wandb", "wandb")
    import wandb

    with run.editing() as stored:
        stored.wandb_id = stored.wandb_id or secrets.token_hex(4)
    # The jobs of a sweep are only numbered, so their names include the sweep's.
    name = "/".join(run.path.parts[-2:]) if config.group else run.path.name
    try:
        return wandb.init(
            id=stored.wandb_id,
            resume="allow",
            project=config.project,
            entity=config.entity,
            group=config.group,
            name=name,
            dir=run.path,
            config=settings,
        )
    except wandb.Error as error:
        raise UsageError(
            f"W&B did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
