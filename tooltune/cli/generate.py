"""`generate` and `relabel`, the commands that have a teacher."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from tooltune.datagen import relabel as relabelling
from tooltune.datagen import teacher_sources
from tooltune.datagen.synthesis import generate as synthesis
from tooltune.datagen.teacher import TeacherOptions
from tooltune.errors import Stopped, UsageError


def generate(arguments: argparse.Namespace) -> None:
    job = synthesis.GenerateJob(
        tools=arguments.tools,
        output=arguments.output,
        traces=arguments.n,
        tasks=arguments.tasks or max(1, arguments.n // 10),
        seeds=arguments.seeds,
        system=arguments.system,
        language=arguments.language,
        topics=arguments.topics,
        run_tools=arguments.run_tools,
        isolated=arguments.isolated,
        reset=arguments.reset,
        tool_timeout=arguments.tool_timeout,
        seed=arguments.seed,
        force=arguments.force,
    )
    with _resumable():
        synthesis.generate(job, _teacher(arguments))


def relabel(arguments: argparse.Namespace) -> None:
    job = relabelling.RelabelJob(arguments.logs, arguments.output, arguments.tools, arguments.force)
    with _resumable():
        relabelling.relabel(job, _teacher(arguments))


def _teacher(arguments: argparse.Namespace) -> TeacherOptions:
    if arguments.endpoint:
        source = teacher_sources.at_endpoint(
            arguments.teacher,
            arguments.endpoint,
            arguments.api_key_env,
            arguments.concurrency,
            arguments.requests_per_minute,
            dict(arguments.teacher_option),
        )
    elif arguments.teacher_option:
        raise UsageError("--teacher-option is for a teacher at an --endpoint.")
    else:
        source = teacher_sources.local(
            arguments.teacher,
            arguments.dtype,
            arguments.trust_remote_code,
            arguments.batch_size,
            may_think=bool(arguments.thinking_tokens),
        )
    return TeacherOptions(arguments.teacher, source, arguments.judge, arguments.max_tokens, arguments.thinking_tokens)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped("Stopped. The teacher's replies are saved, so repeat the command to go on.") from None
