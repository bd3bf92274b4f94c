"""`generate` and `relabel`, the commands that have a teacher."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from tooltune.config import EndpointConfig, ModelConfig, check_address
from tooltune.datagen import relabel as relabelling
from tooltune.datagen.synthesis import generate as synthesis
from tooltune.datagen.teacher import TeacherOptions
from tooltune.errors import Stopped, UsageError
from tooltune.inference import named_models
from tooltune.inference.request import PolicySource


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
        check_address(arguments.endpoint, "--endpoint", arguments.api_key_env, "--api-key-env")
        config = EndpointConfig(
            arguments.endpoint,
            arguments.teacher,
            arguments.api_key_env,
            concurrency=arguments.concurrency,
            options=dict(arguments.teacher_option),
        )
        source: PolicySource = named_models.Hosted(config, ("--endpoint", "--teacher"), arguments.requests_per_minute)
    elif arguments.teacher_option:
        raise UsageError("--teacher-option is for a teacher at an --endpoint.")
    else:
        model = ModelConfig(arguments.teacher, dtype=arguments.dtype, trust_remote_code=arguments.trust_remote_code)
        source = named_models.local(model, arguments.batch_size, may_think=bool(arguments.thinking_tokens))
    return TeacherOptions(arguments.teacher, source, arguments.judge, arguments.max_tokens, arguments.thinking_tokens)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped("Stopped. The teacher's replies are saved, so repeat the command to go on.") from None
