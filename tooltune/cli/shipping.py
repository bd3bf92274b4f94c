"""`export` and `publish`."""

import argparse

from tooltune.shipping.options import Options


def _options(arguments: argparse.Namespace) -> Options:
    return Options(
        merge=arguments.merge,
        tolerance=arguments.tolerance,
        base_model=arguments.base_model,
        trust_remote_code=arguments.trust_remote_code,
        gguf=arguments.gguf,
        traces=arguments.traces,
        pin_tools=not arguments.no_pin_tools,
        check_runtimes=not arguments.no_runtime_check,
    )


def export(arguments: argparse.Namespace) -> None:
    from tooltune.shipping.export import export

    checks = export(arguments.run, arguments.output, _options(arguments))
    print(f"Wrote {arguments.output}. " + "\n".join(checks.lines()))


def publish(arguments: argparse.Namespace) -> None:
    from tooltune.shipping.publish import publish

    publish(arguments.run, arguments.repo_id, _options(arguments), arguments.public, arguments.dry_run)
