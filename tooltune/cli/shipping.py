"""`export` and `publish`."""

import argparse
from typing import Any


def _options(arguments: argparse.Namespace) -> Any:
    from tooltune.shipping.export import Options

    return Options(arguments.merge, arguments.tolerance, arguments.base_model, arguments.trust_remote_code)


def export(arguments: argparse.Namespace) -> None:
    from tooltune.shipping.export import export

    check = export(arguments.run, arguments.output, _options(arguments))
    print(
        f"Wrote {arguments.output}. "
        f"Reloaded, it made the adapter's calls on {check['same']} of {check['total']} sample prompts."
    )


def publish(arguments: argparse.Namespace) -> None:
    from tooltune.shipping.publish import publish

    publish(arguments.run, arguments.repo_id, _options(arguments), arguments.public, arguments.dry_run)
