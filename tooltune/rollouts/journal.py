"""Episodes saved as they end, one to a line, so that a stopped rollout goes on where it was."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

from tooltune.files import append_journal, read_journal, write_jsonl
from tooltune.rollouts.environments import Task
from tooltune.rollouts.loop import Attempt, Ending, Episode
from tooltune.scoring import predictions
from tooltune.trace import Json


class Journal(ABC):
    """A subclass says what a line holds. Every line has the task's `id`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def to_row(self, episode: Episode) -> Json: ...

    @abstractmethod
    def from_row(self, task: Task, row: Json) -> Episode: ...

    def reopen(self, tasks: Sequence[Task]) -> list[Episode]:
        """The saved episodes. Failed ones and a half-written last line leave the file, and so are tried again."""
        by_id = {task.id: task for task in tasks}
        saved = [self.from_row(by_id[row["id"]], row) for row in read_journal(self.path) if row["id"] in by_id]
        kept = [episode for episode in saved if episode.ending is not Ending.FAILED]
        self.rewrite(kept)
        return kept

    def append(self, episodes: Iterable[Episode]) -> None:
        append_journal(self.path, map(self.to_row, episodes))

    def rewrite(self, episodes: Iterable[Episode]) -> None:
        write_jsonl(self.path, map(self.to_row, episodes))


class PredictionJournal(Journal):
    """For one attempt of one step. Only the reply is saved, and it is judged anew each time that it is read."""

    def to_row(self, episode: Episode) -> Json:
        (reply,) = episode.replies
        return predictions.to_row(episode.trace.id, reply)

    def from_row(self, task: Task, row: Json) -> Episode:
        episode = Attempt(task, number=0, max_steps=1).advance(predictions.from_row(row))
        assert episode is not None
        return episode
