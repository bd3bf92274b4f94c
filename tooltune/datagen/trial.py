"""Tries the teacher on a few steps before anything more is spent on it."""

import logging
from collections.abc import Sequence

from tooltune.datagen.teacher import Teacher, ask_for_step
from tooltune.envs.scorers import steps
from tooltune.errors import UsageError
from tooltune.evaluation.retention import easy_calls
from tooltune.trace import Trace

log = logging.getLogger(__name__)

_STEPS = 8


def try_teacher(teacher: Teacher, traces: Sequence[Trace], guidance: str) -> None:
    """Says how it does on steps of these traces, and refuses a teacher that cannot call tools."""
    items = steps.benchmark(traces, _STEPS).items
    replies = teacher.finish(ask_for_step(item.tools, item.turns, guidance) for item in items)
    right = [item for item, reply in zip(items, replies, strict=True) if steps.judge(item, reply).strict]
    if items:
        log.info("Tried on %d steps of your traces, the teacher took %d as they do.", len(items), len(right))
    if any(item.expected for item in right):
        return
    easy = easy_calls()
    replies = teacher.finish(ask_for_step(item.tools, item.turns) for item in easy.items)
    passed = sum(easy.judge(item, reply).strict for item, reply in zip(easy.items, replies, strict=True))
    if 2 * passed < len(replies):
        raise UsageError(
            f"{teacher.options.public_name} cannot call tools: it got {passed} of {len(replies)} easy calls right. "
            f"{teacher.advice()} HuggingFaceTB/SmolLM3-3B can, and llama-server needs --jinja for it."
        )
