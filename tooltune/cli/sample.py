"""`sample`."""

import argparse

from tooltune.config import ModelConfig
from tooltune.datagen import sample as sampling
from tooltune.errors import UsageError
from tooltune.inference.request import Sampling


def sample(arguments: argparse.Namespace) -> None:
    if not arguments.temperature >= 0 or (arguments.temperature == 0 and arguments.attempts > 1):
        raise UsageError("--temperature must be above 0, or all attempts would be the same.")
    if not arguments.tools and (arguments.run_tools or arguments.isolated or arguments.reset):
        raise UsageError("--run-tools, --isolated and --reset need tools. Pass --tools.")
    job = sampling.SampleJob(
        run=arguments.run,
        tasks=arguments.tasks,
        output=arguments.output,
        pairs=arguments.pairs,
        tools=arguments.tools,
        tool_timeout=arguments.tool_timeout,
        attempts=arguments.attempts,
        sampling=Sampling(arguments.max_new_tokens, arguments.temperature, seed=arguments.seed),
        batch_size=arguments.batch_size,
        model=ModelConfig(dtype=arguments.dtype, trust_remote_code=arguments.trust_remote_code),
        bfcl_dir=arguments.bfcl_dir,
        run_tools=arguments.run_tools,
        isolated=arguments.isolated,
        reset=arguments.reset,
        force=arguments.force,
    )
    sampling.sample(job)
