"""`generate`."""

import argparse

from tooltune.datagen.synthesis import generate as synthesis
from tooltune.datagen.synthesis import sources
from tooltune.errors import Stopped, UsageError


def generate(arguments: argparse.Namespace) -> None:
    job = synthesis.GenerateJob(
        tools=arguments.tools,
        output=arguments.output,
        traces=arguments.n,
        tasks=arguments.tasks or max(1, arguments.n // 10),
        teacher=arguments.teacher,
        seeds=arguments.seeds,
        run_tools=arguments.run_tools,
        tool_timeout=arguments.tool_timeout,
        judge=arguments.judge,
        max_tokens=arguments.max_tokens,
        thinking_tokens=arguments.thinking_tokens,
        seed=arguments.seed,
        force=arguments.force,
    )
    if arguments.endpoint:
        source = sources.at_endpoint(
            job.teacher,
            arguments.endpoint,
            arguments.api_key_env,
            arguments.concurrency,
            arguments.requests_per_minute,
            dict(arguments.teacher_option),
        )
    elif arguments.teacher_option:
        raise UsageError("--teacher-option is for a teacher at an --endpoint.")
    else:
        source = sources.local(job.teacher, arguments.dtype, arguments.trust_remote_code, arguments.batch_size)
    try:
        synthesis.generate(job, source)
    except KeyboardInterrupt:
        raise Stopped("Stopped. The teacher's answers are saved, so repeat the command to go on.") from None
