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
    items = [item for item in steps.benchmark(traces, _STEPS_SEARCHED).items if item.expected][:_CALLS]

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
    if freely or _makes_easy_calls(teacher, uses_menu=False):
        return assistant
    # A server may leave a model's calls in its text, as llama-server does with SmolLM3's. The menu needs no parser.
    if _makes_easy_calls(teacher, uses_menu=True):
        log.info("The teacher makes easy calls only from a menu of actions, so it is asked in that way.")
        return with_menu
    raise UsageError(
        f"{teacher.options.public_name} cannot call tools: it got under half of some easy calls right, also from a "
        f"menu. {teacher.advice()} HuggingFaceTB/SmolLM3-3B can, and llama-server needs --jinja for it."
    )


def _makes_easy_calls(teacher: Teacher, uses_menu: bool) -> bool:
    easy = easy_calls()
    replies = teacher.finish(Assistant(uses_menu=uses_menu).step(item.tools, item.turns) for item in easy.items)
    passed = sum(easy.judge(item, reply).strict for item, reply in zip(easy.items, replies, strict=True))
    return 2 * passed >= len(replies)
