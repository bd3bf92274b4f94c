"""Benchmarks whose items take several steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tooltune.envs.bfcl.multi_turn import LAST_CALLING_STEP, MultiTurn, MultiTurnItem
from tooltune.envs.conversation import Conversation, most_steps
from tooltune.envs.environment import Task
from tooltune.envs.items import OWN_TASKS, fixed_sample
from tooltune.envs.journal import EpisodeJournal
from tooltune.envs.rescoring import rescored
from tooltune.envs.rollout import Episode
from tooltune.envs.toolbox import LiveTools, ToolAccess
from tooltune.envs.users import ScriptedUser, SimulatedUser
from tooltune.errors import UsageError, did_you_mean
from tooltune.tools.executor import Executor
from tooltune.trace import Trace, Turn


@dataclass(frozen=True)
class TaskSet:
    """`content` is JSON that changes whenever the tasks do. `reference` gives a right conversation for a task's id."""

    name: str
    split: str
    tasks: list[Task]
    max_steps: int
    sampled: bool
    content: object
    reference: Callable[[str], tuple[Turn, ...]]
    access: ToolAccess | None = None
    # Gives a stored episode today's verdict, or None if it must be played again.
    rescore: Callable[[Episode], Episode | None] | None = None

    @property
    def is_own(self) -> bool:
        return self.name == OWN_TASKS

    @property
    def takes_turns(self) -> bool:
        return bool(self.access and self.access.takes_turns)

    def journal(self, path: Path) -> EpisodeJournal:
        return EpisodeJournal(path, self._kept, self.access.conditions if self.access else None)

    def _kept(self, stored: Episode) -> Episode | None:
        """A real tool's error may have a cause that has been fixed since, such as a database that was down."""
        episode = self.rescore(stored) if self.rescore else stored
        return None if episode and self.access and episode.verdict.error == "tool error" else episode


def own_tasks(
    traces: Sequence[Trace], access: ToolAccess | None, limit: int | None = None, simulated_by: object = None
) -> TaskSet:
    """At most `limit` of the traces, as a fixed sample. Ids in a file may repeat, so each gets its number.

    `simulated_by` is JSON that names the model that plays the user, if one does.
    """
    for trace in traces:
        _check_task(trace, access.executor if access else None)
    numbered = [replace(trace, id=f"{number}:{trace.id}") for number, trace in enumerate(traces)]
    chosen = {trace.id for trace in fixed_sample(numbered, limit)}
    sample = {each.id: trace for each, trace in zip(numbered, traces, strict=True) if each.id in chosen}
    user = SimulatedUser if simulated_by else ScriptedUser

    def environment(task_id: str) -> Conversation:
        return Conversation(task_id, sample[task_id], LiveTools(access) if access else None, user(sample[task_id]))

    def rescore(episode: Episode) -> Episode | None:
        return rescored(episode, sample[episode.trace.id], access, user(sample[episode.trace.id]))

    # Stored folders are named after this, so each later part joins it only where it is in use.
    content = [[trace.to_json() for trace in sample.values()], access.executor.fingerprint if access else None]
    later = {"withheld": access.withheld if access else None, "user": simulated_by}
    return TaskSet(
        name=OWN_TASKS,
        split="held-out",
        tasks=[Task(task_id, partial(environment, task_id)) for task_id in sample],
        max_steps=max(map(most_steps, sample.values())),
        sampled=len(sample) < len(traces),
        content=[*content, *({key: value} for key, value in later.items() if value)],
        reference=lambda task_id: sample[task_id].turns,
        access=access,
        rescore=rescore,
    )


def _check_task(trace: Trace, executor: Executor | None) -> None:
    names = [tool.name for tool in trace.tools]
    arguments = [f"{tool.name}.{key}" for tool in trace.tools for key in tool.parameters.get("properties", ())]
    for key, given, known in (
        ("read_only", trace.read_only, names),
        ("free_arguments", trace.free_arguments, arguments),
    ):
        for name in sorted(set(given) - set(known)):
            hint = did_you_mean(name, known) or f" It takes names such as {next(iter(known), 'tool')}."
            raise UsageError(f"{key} of the task {trace.id} names {name}, which its tools do not have.{hint}")
    if executor is None:
        return
    called = {call.name for turn in trace.turns if turn.is_target for call in turn.calls}
    for name in sorted(called - {tool.name for tool in executor.tools}):
        raise UsageError(
            f"The task {trace.id} calls {name}, which the tools to run do not have. "
            "Name the tools that the tasks were written for, or none to use the recorded results."
        )


def multi_turn_tasks(name: str, split: str, items: Sequence[MultiTurnItem], sampled: bool) -> TaskSet:
    by_id = {item.id: item for item in items}
    return TaskSet(
        name=f"{name} multi-turn",
        split=split,
        tasks=[Task(item.id, partial(MultiTurn, item)) for item in items],
        max_steps=LAST_CALLING_STEP * max((len(item.requests) for item in items), default=0),
        sampled=sampled,
        content=[name, list(by_id)],
        reference=lambda task_id: by_id[task_id].reference_turns(),
    )
