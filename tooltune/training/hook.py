"""The epoch hook: saves, scores, keeps the best adapter, and stops on a signal."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from tooltune.errors import Stopped, first_line
from tooltune.files import replace_folder
from tooltune.reporting.tracker import Tracker
from tooltune.runs import Run
from tooltune.training.trainer import TreeTrainer

log = logging.getLogger(__name__)

# Scores the model as it is after this epoch and step, and gives the figure that picks the best epoch.
Score = Callable[[int, int], float]


class EpochHook(TrainerCallback):
    def __init__(
        self,
        trainer: TreeTrainer,
        run: Run,
        tracker: Tracker,
        score: Score | None,
        describe: Callable[[Path, int, int], None],
    ) -> None:
        self._trainer, self._run, self._tracker, self._score, self._describe = trainer, run, tracker, score, describe
        self._ranks = trainer.ranks

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.metrics["history"] = [
            row for row in self._run.metrics.get("history", []) if row["step"] <= state.global_step
        ]
        # Before the first step, or on a resume from a checkpoint whose scoring was cut short.
        if state.global_step % len(self._trainer.steps) == 0 or state.global_step == state.max_steps:
            self._close_epoch(state.global_step)
        shown = None if self._ranks.main else True
        self._bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", leave=False, disable=shown)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            row = {"step": state.global_step, **{key: logs[key] for key in ("epoch", "loss", "learning_rate")}}
            self._run.metrics["history"].append(row)
            self._tracker.step(row | self._trainer.throughput())
            self._bar.set_postfix(loss=f"{logs['loss']:.3f}")
            if self._bar.disable:
                log.info("Step %d of %d: loss %.3f", state.global_step, state.max_steps, logs["loss"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()
        control.should_log |= state.global_step in (1, state.max_steps)
        if self._ranks.stop_requested():
            self._trainer.save_checkpoint()
            self._save_metrics()
            raise Stopped(
                f"Stopped at step {state.global_step}, which is saved. "
                f"Go on with: tooltune train resume={self._run.path}"
            )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_metrics()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.save_checkpoint()  # First, so that nothing that goes wrong in scoring can lose training.
        self._save_metrics()
        self._close_epoch(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()

    def _save_metrics(self) -> None:
        self._run.metrics["throughput"] = self._trainer.throughput() or self._run.metrics.get("throughput", {})
        self._ranks.once(self._run.save)

    def _close_epoch(self, step: int) -> None:
        metrics, epoch = self._run.metrics, -(-step // len(self._trainer.steps))
        if epoch <= metrics.get("epochs_closed", -1):
            return
        score = self._scored(epoch, step)
        best = metrics.get("best", {}).get("score")
        if epoch and (best is None or (score is not None and score >= best)):
            self.save_adapter(self._run.adapter, epoch, step)
            metrics["best"] = {"epoch": epoch, "step": step, "score": score}
        metrics["epochs_closed"] = epoch
        self._save_metrics()

    def _scored(self, epoch: int, step: int) -> float | None:
        try:
            return self._score(epoch, step) if self._score else None
        except Stopped:
            raise
        except Exception as error:
            log.warning("Scoring epoch %d failed, and training goes on: %s", epoch, first_line(error))
            self._run.metrics.setdefault("scoring_failures", []).append({"epoch": epoch, "error": first_line(error)})
            return None

    def save_adapter(self, folder: Path, epoch: int, step: int) -> None:
        partial = folder.with_name(f".{folder.name}.partial")
        self._ranks.once(lambda: shutil.rmtree(partial, ignore_errors=True))
        self._trainer.save_model(str(partial), _internal_call=True)

        def finish() -> None:
            (partial / "README.md").unlink(missing_ok=True)  # PEFT's blank card.
            self._describe(partial, epoch, step)
            replace_folder(partial, folder)

        self._ranks.once(finish)
