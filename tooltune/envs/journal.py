"""Episodes saved as they end, one to a line, so that a stopped rollout goes on where it was."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tooltune.envs import predictions
from tooltune.envs.environment import Task
from tooltune.envs.rollout import Ending, Episode, replay
from tooltune.envs.verdicts import Mistake, Verdict
from tooltune.files import append_journal, read_journal, write_jsonl
from tooltune.messages import request_tools
from tooltune.trace import Call, Json, Trace, Turn, to_messages


class Journal(ABC):
    """A subclass says what a line holds. Every line has the task's `id`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def to_row(self, episode: Episode) -> Json: ...

    @abstractmethod
    def from_row(self, task: Task, row: Json) -> Episode: ...

    def reopen(self, tasks: Sequence[Task]) -> list[Episode]:
        """The saved episodes. Unsettled ones and a half-written last line leave the file, and so are tried again."""
        by_id = {task.id: task for task in tasks}
        saved = [self.from_row(by_id[row["id"]], row) for row in read_journal(self.path) if row["id"] in by_id]
        kept = [episode for episode in saved if episode.is_settled]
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
        episode = replay(task, 0, 1, [predictions.from_row(row)])
        assert episode is not None
        return episode


class EpisodeJournal(Journal):
    """A line is the conversation as a trace, with its verdict. That is saved, since judging anew would run tools."""

    def to_row(self, episode: Episode) -> Json:
        facts: Json = {"attempt": episode.attempt, "ending": episode.ending, "verdict": episode.verdict.to_json()}
        if slip := episode.verdict.mistake:
            instead = to_messages([slip.instead])[0] if slip.instead else None
            facts["slip"] = {"kind": slip.kind, "detail": slip.detail, "turn": slip.turn, "instead": instead}
        return episode.trace.to_json() | facts

    def from_row(self, task: Task, row: Json) -> Episode:
        trace = Trace(row["id"], request_tools(row["tools"]), tuple(map(_turn, row["messages"])))
        verdict = Verdict.from_json(row["verdict"])
        if slip := row.get("slip"):
            instead = slip["instead"] and _turn(slip["instead"])
            verdict = replace(verdict, mistake=Mistake(slip["kind"], slip["detail"], slip["turn"], instead))
        return Episode(trace, row["attempt"], (), Ending(row["ending"]), verdict)


def _turn(message: Json) -> Turn:
    """Exactly as `to_messages` wrote it. The readers of traces would refuse an episode that went wrong."""
    calls = tuple(Call(**call["function"]) for call in message.get("tool_calls", ()))
    thought = message.get("reasoning_content", "")
    return Turn(message["role"], message["content"], calls, thought, message.get("weight", 1))
