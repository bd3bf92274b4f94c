"""Episodes saved as they end, one to a line, so that a stopped rollout goes on where it was."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tooltune.envs import predictions
from tooltune.envs.environment import Task
from tooltune.envs.rollout import Ending, Episode, replay
from tooltune.envs.verdicts import Mistake, Verdict
from tooltune.formats.base import Format
from tooltune.messages import request_tools
from tooltune.trace import Call, Json, Trace, Turn, to_messages
from tooltune.utils.files import append_journal, read_journal, write_jsonl


class Journal(ABC):
    """A subclass says what a line holds. Every line has the task's `id`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def to_row(self, episode: Episode) -> Json: ...

    @abstractmethod
    def from_row(self, task: Task, row: Json) -> Episode | None:
        """None if the attempt must be made again."""

    def reopen(self, tasks: Sequence[Task]) -> list[Episode]:
        """The saved episodes. Unsettled ones and a half-written last line leave the file, and so are tried again."""
        by_id = {task.id: task for task in tasks}
        saved = [self.from_row(by_id[row["id"]], row) for row in read_journal(self.path) if row["id"] in by_id]
        kept = [episode for episode in saved if episode and episode.is_settled]
        self.rewrite(kept)
        return kept

    def append(self, episodes: Iterable[Episode]) -> None:
        append_journal(self.path, map(self.to_row, episodes))

    def rewrite(self, episodes: Iterable[Episode]) -> None:
        write_jsonl(self.path, map(self.to_row, episodes))


class PredictionJournal(Journal):
    """For one attempt of one step. Only the reply is saved, and it is judged anew each time that it is read."""

    def __init__(self, path: Path, older_rows: Format | None = None) -> None:
        super().__init__(path)
        self._older_rows = older_rows

    def to_row(self, episode: Episode) -> Json:
        (reply,) = episode.replies
        return predictions.to_row(episode.trace.id, reply)

    def from_row(self, task: Task, row: Json) -> Episode | None:
        return replay(task, 0, 1, [predictions.from_row(row, self._older_rows)])


class EpisodeJournal(Journal):
    """A line is the conversation as a trace, with its verdict.

    `rescore` gives a saved episode as today's rules judge it. `conditions` stands for the state of the real tools, and
    an episode that was saved under others is made again.
    """

    def __init__(
        self, path: Path, rescore: Callable[[Episode], Episode | None] | None = None, conditions: str | None = None
    ) -> None:
        super().__init__(path)
        self._rescore = rescore
        self._conditions = conditions

    def to_row(self, episode: Episode) -> Json:
        row = episode_to_row(episode)
        return row | {"conditions": self._conditions} if self._conditions else row

    def from_row(self, task: Task, row: Json) -> Episode | None:
        if row.get("conditions", self._conditions) != self._conditions:
            return None
        episode = episode_from_row(row)
        return self._rescore(episode) if self._rescore else episode


def episode_to_row(episode: Episode) -> Json:
    facts: Json = {"attempt": episode.attempt, "ending": episode.ending, "verdict": episode.verdict.to_json()}
    if mistake := episode.verdict.mistake:
        instead = to_messages([mistake.instead])[0] if mistake.instead else None
        facts["slip"] = {"kind": mistake.kind, "detail": mistake.detail, "turn": mistake.turn, "instead": instead}
        facts["slip"] |= {"words": mistake.words, "call": mistake.call}
    if failed := [place for place, turn in enumerate(episode.trace.turns) if turn.failed]:
        facts["failed_results"] = failed
    return episode.trace.to_json() | facts


def episode_from_row(row: Json) -> Episode:
    failed = row.get("failed_results", ())
    turns = tuple(replace(_turn(message), failed=place in failed) for place, message in enumerate(row["messages"]))
    verdict = Verdict.from_json(row["verdict"])
    if stored := row.get("slip"):
        instead = stored["instead"] and _turn(stored["instead"])
        place = (stored["turn"], instead, stored.get("words", ""), stored.get("call"))
        verdict = replace(verdict, mistake=Mistake(stored["kind"], stored["detail"], *place))
    return Episode(
        Trace(row["id"], request_tools(row["tools"]), turns), row["attempt"], (), Ending(row["ending"]), verdict
    )


def _turn(message: Json) -> Turn:
    """Exactly as `to_messages` wrote it. The readers of traces would refuse an episode that went wrong."""
    calls = tuple(Call(**call["function"]) for call in message.get("tool_calls", ()))
    thought = message.get("reasoning_content", "")
    return Turn(message["role"], message["content"], calls, thought, message.get("weight", 1))
