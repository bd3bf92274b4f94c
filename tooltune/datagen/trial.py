"""Tries the teacher on a few calls before anything more is spent on it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tooltune.datagen.assistant import Assistant
from tooltune.datagen.teacher import Teacher
from tooltune.envs.scorers import steps
from tooltune.errors import UsageError
from tooltune.evaluation.retention import easy_calls
from tooltune.trace import Trace

log = logging.getLogger(__name__)

_CALLS = 8
_STEPS_SEARCHED = 64


def try_teacher(teacher: Teacher, traces: Sequence[Trace], assistant: Assistant) -> Assistant:
    """The better way to ask it for steps of these traces. Refuses a teacher that cannot call tools."""
    unseen = [trace for trace in traces if trace not in assistant.examples]
    items = [item for item in steps.benchmark(unseen, _STEPS_SEARCHED).items if item.expected][:_CALLS]

    def right(tried: Assistant) -> int:
        replies = teacher.finish(tried.step(item.tools, item.turns) for item in items)
        return sum(steps.judge(item, reply).strict for item, reply in zip(items, replies, strict=True))

    freely = right(assistant)
    if items:
        log.info("Tried on %d calls of your traces, the teacher made %d as they do.", len(items), freely)
    if 2 * freely > len(items):
        return assistant
    with_menu = replace(assistant, uses_menu=True)
    if (from_menu := right(with_menu)) > freely:
        log.info("Choosing from a menu of actions, it made %d, so it is asked in that way.", from_menu)
        return with_menu
    return assistant if freely else _by_easy_calls(teacher, assistant)


def _by_easy_calls(teacher: Teacher, assistant: Assistant) -> Assistant:
    """A server may leave a model's calls in its text, as llama-server does with SmolLM3's. The menu needs no parser."""
    easy = easy_calls()
    most = 0
    for uses_menu in (False, True):
        replies = teacher.finish(Assistant(uses_menu=uses_menu).step(item.tools, item.turns) for item in easy.items)
        most = max(most, sum(easy.judge(item, reply).strict for item, reply in zip(easy.items, replies, strict=True)))
        if 2 * most >= len(replies):
            if uses_menu:
                log.info("The teacher makes easy calls only from a menu of actions, so it is asked in that way.")
            return replace(assistant, uses_menu=uses_menu)
    raise UsageError(
        f"{teacher.options.public_name} cannot call tools: it got {most} of {len(easy.items)} easy calls right. "
        f"{teacher.advice()} HuggingFaceTB/SmolLM3-3B can, and llama-server needs --jinja for it."
    )
