"""Benchmarks whose items take several steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tooltune.envs.bfcl.multi_turn import LAST_CALLING_STEP, MultiTurn, MultiTurnItem
from tooltune.envs.conversation import Conversation, most_steps
from tooltune.envs.environment import Task
from tooltune.envs.items import OWN_TASKS, fixed_sample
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

    @property
    def is_own(self) -> bool:
        return self.name == OWN_TASKS


def own_tasks(traces: Sequence[Trace], executor: Executor | None, limit: int | None = None) -> TaskSet:
    """At most `limit` of the traces, as a fixed sample. Ids in a file may repeat, so each gets its number."""
    for trace in traces:
        _check_task(trace, executor)
    numbered = [replace(trace, id=f"{number}:{trace.id}") for number, trace in enumerate(traces)]
    chosen = {trace.id for trace in fixed_sample(numbered, limit)}
    sample = {each.id: trace for each, trace in zip(numbered, traces, strict=True) if each.id in chosen}
    return TaskSet(
        name=OWN_TASKS,
        split="held-out",
        tasks=[Task(task_id, partial(Conversation, task_id, trace, executor)) for task_id, trace in sample.items()],
        max_steps=max(map(most_steps, sample.values())),
        sampled=len(sample) < len(traces),
        content=[[trace.to_json() for trace in sample.values()], executor.fingerprint if executor else None],
        reference=lambda task_id: sample[task_id].turns,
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
