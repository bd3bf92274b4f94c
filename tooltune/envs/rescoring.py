"""Scores a stored attempt at a task again, from its replies and results. No model is asked, and no tool is run."""

from collections import deque
from contextlib import closing
from dataclasses import replace
from itertools import takewhile

from tooltune.envs.conversation import Conversation, most_steps
from tooltune.envs.environment import MODEL, Task
from tooltune.envs.predictions import has_quoted_arguments
from tooltune.envs.reference import RecordedCall
from tooltune.envs.rollout import Episode, Prompting, play
from tooltune.envs.toolbox import RecordedTools, ToolAccess
from tooltune.envs.users import ScriptedUser
from tooltune.tools.executor import Result
from tooltune.trace import Call, Reply, Trace, Turn

# No rule for calls or answers changes such a verdict, and the stored turns do not hold all that led to it.
_FINAL = {"format", "cut off", "too long", "loop"}


class _StoredTools(RecordedTools):
    """Gives the results that it is handed. The last calls of an attempt have none, and get the recorded ones."""

    def __init__(self, episode: Episode, access: ToolAccess | None) -> None:
        verdict = episode.verdict
        self.waiting: deque[Turn] = deque()
        self.read_only = access.executor.read_only if access else frozenset()
        self.checks_state = access.checks_state if access else verdict.state is not None
        self._state = verdict.state
        if verdict.calls_right is None:  # The first releases stored only what followed from the check.
            self._state = {None: True, "wrong state": False}.get(verdict.error)

    def run(self, call: Call, recorded: RecordedCall | None) -> Result:
        if not self.waiting:
            return super().run(call, recorded)
        stored = self.waiting.popleft()
        return Result(stored.content, stored.failed)

    def check_state(self, task: Trace) -> bool | None:
        return self._state


def rescored(episode: Episode, reference: Trace, access: ToolAccess | None, user: ScriptedUser) -> Episode | None:
    """The episode with the verdict of today's rules, or None if under them it would have gone on."""
    turns = episode.trace.turns
    is_older = episode.verdict.calls_right is None
    if is_older and episode.verdict.error == "format" and has_quoted_arguments(turns[-1].content):
        return None
    if episode.verdict.error in _FINAL or not episode.is_settled:
        return _as_stored(episode)
    tools = _StoredTools(episode, access)
    offered = [tool.name for tool in reference.tools]
    task = Task(episode.trace.id, lambda: Conversation(episode.trace.id, reference, tools, user))
    with closing(play(task, episode.attempt, most_steps(reference), Prompting())) as attempt:
        ask = next(attempt)
        place = 0
        while True:
            place = len(ask.request.turns) if ask.policy == MODEL else place + 1
            if place >= len(turns) or turns[place].role != ("assistant" if ask.policy == MODEL else "user"):
                return None
            turn = turns[place]
            results = takewhile(lambda later: later.role == "tool", turns[place + 1 :])
            tools.waiting = deque(
                result for call, result in zip(turn.calls, results, strict=False) if call.name in offered
            )
            try:
                ask = attempt.send(Reply(turn.content, turn.calls, turn.content, turn.thought))
            except StopIteration as end:
                return _with_verdict(episode, end.value)


def _with_verdict(stored: Episode, again: Episode) -> Episode:
    """The results of an attempt's last calls are not stored, so what was found in them stands."""
    mistake = stored.verdict.mistake
    if mistake and mistake.kind == "tool error" and mistake.turn == len(stored.trace.turns) - 1:
        return _as_stored(stored)
    return replace(stored, verdict=again.verdict)


def _as_stored(failed: Episode) -> Episode:
    """Less what a judge added, since there may be another judge now, or none."""
    return replace(failed, verdict=replace(failed.verdict, calls_right=False, violations=()))
