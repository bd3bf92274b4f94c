"""The trainer's callback: it logs, saves, scores, keeps the best adapter, and stops on a signal."""

import logging
import math
import shutil
import time
from pathlib import Path

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tooltune.errors import Stopped, first_line, is_disk_full
from tooltune.evaluation import seen
from tooltune.inference import adapters
from tooltune.inference.models import LoadedModel
from tooltune.inference.pretrained import pinned
from tooltune.store.records import BestEpoch, EvalRecord, LossPoint, ScoringFailure
from tooltune.trace import Json
from tooltune.training import finalists
from tooltune.training.job import Job
from tooltune.training.scoring import RunScorer
from tooltune.training.trainer import TreeTrainer
from tooltune.utils.files import replace_folder
from tooltune.utils.progress import time_left

log = logging.getLogger(__name__)


class EvalCallback(TrainerCallback):
    def __init__(
        self, job: Job, trainer: TreeTrainer, loaded: LoadedModel, scorer: RunScorer | None, card_facts: Json
    ) -> None:
        self._job = job
        self._ranks = job.ranks
        self._record = job.run.record
        self._trainer = trainer
        self._loaded = loaded
        self._scorer = scorer
        self._card_facts = card_facts
        self._began: tuple[float, int] | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        update = state.global_step
        # Updates after the checkpoint are trained again.
        self._record.history = tuple(point for point in self._record.history if point.update <= update)
        # Before the first update, or on a resume from a checkpoint whose scoring was cut short.
        if update % len(self._trainer.updates) == 0 or update == state.max_steps:
            self._close_epoch(state)
        hidden = None if self._ranks.main else True  # With None, tqdm draws only in a terminal.
        self._bar = tqdm(total=state.max_steps, initial=update, desc="Training", leave=False, disable=hidden)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # The reference's pass comes before the first step, and is no part of the pace.
        self._began = self._began or (time.monotonic(), state.global_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if "loss" not in logs:
            return
        point = LossPoint(
            update=state.global_step,
            epoch=logs["epoch"],
            loss=logs["loss"],
            learning_rate=logs["learning_rate"],
        )
        self._record.history += (point,)
        self._job.tracker.loss(point, self._trainer.throughput())
        self._bar.set_postfix(loss=f"{point.loss:.3f}")
        if self._bar.disable and self._began:
            started, first = self._began
            left = time_left(time.monotonic() - started, point.update - first, state.max_steps - point.update)
            log.info("Step %d of %d: loss %.3f.%s", point.update, state.max_steps, point.loss, left)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._bar.update()
        control.should_log |= state.global_step in (1, state.max_steps)
        if self._ranks.stop_requested():
            self._trainer.save_checkpoint()
            self._save_record()
            raise Stopped(f"Stopped at step {state.global_step}, which is saved.")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._save_record()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._trainer.save_checkpoint()  # First, so that nothing that goes wrong in scoring can lose training.
        self._save_record()
        self._close_epoch(state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._bar.close()

    def _save_record(self) -> None:
        if throughput := self._trainer.throughput():  # A run that is only opened again has measured none.
            self._record.throughput = throughput
            self._record.compute = self._trainer.facts()
        self._ranks.once(self._job.run.save)

    def _close_epoch(self, state: TrainerState) -> None:
        """Scores the epoch that ends at this update, and keeps its adapter if it is the best so far."""
        update = state.global_step
        epoch = math.ceil(update / len(self._trainer.updates))
        if self._record.epochs_closed is not None and epoch <= self._record.epochs_closed:
            return
        if epoch - 1 == self._record.held_out_until:
            self._ranks.once(lambda: seen.add_validation(self._job.run.path))
        scored = self._score(epoch, update)
        score = scored.score if scored else None
        keeps_last = self._scorer is not None and self._scorer.keeps_last
        if keeps_last and score is None and self._record.best:
            score = self._record.best.score  # The last that was measured, so that a sweep can still rank the run.
        this = BestEpoch(epoch=epoch, update=update, score=score)
        if epoch > 0 and (keeps_last or self._beats_the_best(scored, is_last=update == state.max_steps)):
            self._save_adapter(self._job.run.adapter, this)
            self._record.best = this
        if epoch > 0 and not keeps_last and score is not None:
            self._offer_as_finalist(this)
        self._record.epochs_closed = epoch
        self._save_record()

    def _offer_as_finalist(self, this: BestEpoch) -> None:
        run = self._job.run
        found = self._record.retention
        if found is None or found.finalists is None:
            return
        earlier = found.finalists
        self._ranks.once(lambda: finalists.remove_all_but(run, earlier))
        if this in (best := finalists.with_another(earlier, this, self._record.best)):
            self._save_adapter(finalists.folder_of(run, this), this)
        found.finalists = best

    def _beats_the_best(self, scored: EvalRecord | None, is_last: bool) -> bool:
        """A tie goes to the later epoch, and so does a choice between epochs that have no score."""
        best = self._record.best
        if best is None or best.score is None:
            return True
        if scored is None:
            return False
        # The last epoch has the whole schedule behind it, so a lead over it that is within the noise is mostly luck.
        margin = scored.standard_error if is_last and self._record.favours_last_epoch else 0
        return scored.score + margin >= best.score

    def _score(self, epoch: int, update: int) -> EvalRecord | None:
        """None if nothing is scored, or if scoring fails: that must not cost the training."""
        if self._scorer is None:
            return None
        try:
            return self._scorer.score_epoch(self._loaded, epoch, update)
        except Exception as error:
            if isinstance(error, Stopped) or is_disk_full(error, self._job.run.path):
                raise
            log.warning("Scoring epoch %d failed, and training goes on: %s", epoch, first_line(error))
            self._record.scoring_failures += (ScoringFailure(epoch=epoch, error=first_line(error)),)
            return None

    def _save_adapter(self, folder: Path, this: BestEpoch) -> None:
        """Written out of sight and then renamed, so that an adapter is whole or absent."""
        partial = folder.with_name(f".{folder.name}.partial")
        self._ranks.once(lambda: shutil.rmtree(partial, ignore_errors=True))
        self._trainer.save_model(str(partial), _internal_call=True)
        self._ranks.once(lambda: self._describe_adapter(partial, this.epoch, this.update))
        self._ranks.once(lambda: replace_folder(partial, folder))

    def _describe_adapter(self, folder: Path, epoch: int, update: int) -> None:
        setup = self._job.setup
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank card.
        setup.tokenizer.chat_template = setup.fmt.chat_template
        setup.tokenizer.save_pretrained(folder)
        facts = {"stops": self._loaded.stops, "epoch": epoch, "step": update, **self._card_facts}
        if setup.method != "sft":
            facts["method"] = setup.method
        if setup.lineage:
            facts["lineage"] = setup.lineage
        adapters.write_card(folder, pinned(setup.model), setup.target, setup.fmt, **facts)
