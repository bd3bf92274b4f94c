"""What metrics.json holds, as typed records."""

import math
import re
from collections import Counter
from enum import StrEnum
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tooltune.trace import Json

# Of metrics.json, tooltune.json and study.json.
FORMAT_VERSION = 1

VerdictKind = Literal["official", "strict"]
VERDICT_KINDS: tuple[VerdictKind, ...] = ("official", "strict")


class StoredRecord(BaseModel):
    """Is written back as it was read: keys that it lacked stay out, and keys of a later release stay in.

    Only fields that were given or assigned are written. So sequences are tuples, which cannot change in place.
    """

    model_config = ConfigDict(extra="allow", validate_by_name=True, serialize_by_alias=True)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_unset=True)


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


class Stage(StrEnum):
    """Which model an evaluation scored: the one in training after some epoch, or one loaded from disk."""

    EPOCH = "epoch"
    SAVED = "saved"


class Counts(StoredRecord):
    """The verdicts of one category. `correct` counts the official ones."""

    correct: int
    strict: int
    total: int
    errors: dict[str, int]
    # At each task. The counts above are then of attempts.
    attempts: int = 1
    # Of whole tasks: attempts whose calls were right, whatever their words; and unwanted calls to tools that may write.
    calls_right: int | None = None
    unwanted_writes: int | None = None
    # With a judge: how often each rule of the system prompt was broken, and the attempts on which it gave no verdict.
    violations: dict[str, int] | None = None
    unjudged: int = 0

    @property
    def items(self) -> int:
        return self.total // self.attempts

    @property
    def measures(self) -> dict[str, float]:
        """The means of whatever else the benchmark measures, such as argument F1."""
        return self.model_extra or {}

    def passed(self, kind: VerdictKind) -> int:
        return self.strict if kind == "strict" else self.correct

    def rate(self, kind: VerdictKind) -> float:
        return self.passed(kind) / self.total


class EvalRecord(StoredRecord):
    """One model's scores on one benchmark. `name` is its folder under eval/, and epoch 0 is the base model."""

    name: str
    epoch: int | None = None
    # How many optimizer updates the model had had. The file, like the trainer's options, calls them steps.
    update: int | None = Field(default=None, validation_alias="step", serialization_alias="step")
    # Heads the scores where the epoch would not say what was scored.
    variant: str | None = None
    benchmark: str
    split: str
    sampled: bool = False
    guided: str = "off"
    shots: int = 0
    categories: dict[str, Counts]
    # Where the split is `all`: the same counts over the test items alone.
    test_part: dict[str, Counts] | None = None
    # Where the run was trained on some of the user's items: the counts over those, and over the rest, if there are any.
    seen: Counts | None = None
    unseen: Counts | None = None
    # Whose wording BFCL's tools had, who played the user, and the judge's name with what it was trusted to judge.
    prompt: str = "tooltune"
    user: str = "scripted"
    judge: str | None = None
    judged: tuple[str, ...] = ()

    @property
    def stage(self) -> Stage:
        """Version 1 stores the stage only in the name; see `epoch_eval_name`."""
        return Stage.EPOCH if re.fullmatch(r"(own-|tasks-|multi-turn-)?epoch-\d+", self.name) else Stage.SAVED

    @property
    def score(self) -> float:
        """The mean of the categories' strict rates, which picks the best epoch and ranks a sweep."""
        return fmean(counts.rate("strict") for counts in self._scored)

    @property
    def standard_error(self) -> float:
        """How far `score` would typically move with another draw of the items."""
        variances = [each.rate("strict") * (1 - each.rate("strict")) / each.items for each in self._scored]
        return math.sqrt(fmean(variances) / len(variances))

    @property
    def _scored(self) -> list[Counts]:
        return [self.unseen] if self.unseen else list(self.categories.values())

    @property
    def errors(self) -> Counter[str]:
        """How often each kind of error was made, over all categories."""
        errors: Counter[str] = Counter()
        for counts in self.categories.values():
            errors.update(counts.errors)
        return errors


EpochPrefix = Literal["", "own-", "tasks-", "multi-turn-"]


def epoch_eval_name(epoch: int, prefix: EpochPrefix) -> str:
    """The name under which the epoch hook saves an evaluation. The prefix tells its benchmarks apart."""
    return f"{prefix}epoch-{epoch}"


class Loss(StoredRecord):
    """A category of the retention check in which the tuned model is clearly worse. The counts are of right items."""

    category: str
    before: int
    after: int
    items: int


class BestEpoch(StoredRecord):
    """The epoch that is kept in adapter/, or one that may be. It has no score if none was measured."""

    epoch: int
    update: int = Field(validation_alias="step", serialization_alias="step")
    score: float | None


class Retention(StoredRecord):
    """`losses` is None until both models have been checked, and if the starting model cannot call tools."""

    could_call_tools: bool
    # Whether it thinks before it replies, and so needs room for that.
    thinks: bool = False
    losses: tuple[Loss, ...] | None = None
    # The BFCL categories whose sample left doubt, and of which the check therefore has all the dev items.
    second_look: tuple[str, ...] = ()
    # The epochs among which the check is yet to choose, best first. None where it has no say.
    finalists: tuple[BestEpoch, ...] | None = None
    # The best epoch, if it had a clear loss and another was kept.
    passed_over: BestEpoch | None = None


class Schedule(StoredRecord):
    """How long a run trains, as it was chosen when the run began."""

    epochs: float
    updates: int
    # With little data, the validation split is trained on too, after this epoch.
    held_out_until: int | None = None


class TrainingFit(StoredRecord):
    """How many steps of a sample of its own training data the adapter gets right."""

    right: int
    steps: int


class LossPoint(StoredRecord):
    update: int = Field(validation_alias="step", serialization_alias="step")
    epoch: float
    loss: float
    learning_rate: float


class ScoringFailure(StoredRecord):
    epoch: int
    error: str


class StartingModel(StoredRecord):
    """The model that training began from. `revision` is the commit, if it came from the Hub."""

    name: str
    revision: str | None
    # The hash of the weights that `model.adapter` named.
    adapter: str | None = None


class InputRecord(StoredRecord):
    """One source of data. `sha256` maps each of its files to the hash of the content."""

    name: str
    public: bool
    license: str | None
    sha256: dict[str, str]
    trained_on: bool = True


class ScoredModel(StoredRecord):
    """What a folder made by `eval` is about: a local model with the hashes of its weights, or an endpoint."""

    model: Json
    target: Json
    weights: dict[str, str] | None = None
    endpoint: Json | None = None

    @property
    def name(self) -> str:
        at_endpoint = self.endpoint["model"] if self.endpoint else None
        return at_endpoint or self.model["name"]


class RunRecord(StoredRecord):
    """The whole of metrics.json. A training run has `model` and `target`; a folder made by `eval` has `subject`."""

    format_version: int = FORMAT_VERSION
    versions: dict[str, str] = {}
    status: Status = Status.RUNNING
    subject: ScoredModel | None = None
    model: StartingModel | None = None
    target: str | None = None
    method: str = "sft"
    # Of the base model's weights, when the run began.
    dtype: str | None = None
    # Of the prompt templates. A run keeps the one that it began with, and the first was not recorded.
    template_edition: int = 1
    # Of the rules by which its data was read. Those before the third were not recorded.
    data_edition: int = 2
    # The working directory, against which the settings' relative paths are read.
    started_in: str | None = None
    inputs: tuple[InputRecord, ...] = ()
    traces_per_step: int | None = None
    token_hash: str | None = None
    schedule: Schedule | None = None
    evals: tuple[EvalRecord, ...] = ()
    wandb_id: str | None = None
    # For each Toolformer tool, how many calls reached each stage of annotation.
    toolformer: dict[str, dict[str, int]] | None = None
    history: tuple[LossPoint, ...] = ()
    # Whether an earlier epoch must beat the last by more than a standard error. Older runs keep any higher score.
    favours_last_epoch: bool = False
    # The last epoch that was scored and weighed against the best.
    epochs_closed: int | None = None
    throughput: dict[str, float] = {}
    # How the trainer computed: its attention, token budget, checkpointing and Hub kernels.
    compute: Json = {}
    best: BestEpoch | None = None
    scoring_failures: tuple[ScoringFailure, ...] = ()
    training_fit: TrainingFit | None = None
    # How many examples `data.replay` added.
    replayed: int = 0
    retention: Retention | None = None
    score: float | None = None

    @property
    def held_out_until(self) -> int | None:
        return self.schedule.held_out_until if self.schedule else None

    @property
    def key_epochs(self) -> set[int]:
        """The base model, the last epoch with a validation score, and the one that is kept."""
        return {0, self.held_out_until or 0, self.best.epoch if self.best else 0}

    @property
    def model_name(self) -> str | None:
        described = self.subject or self.model
        return described.name if described else None

    @property
    def target_name(self) -> str | None:
        return self.subject.target["name"] if self.subject else self.target
