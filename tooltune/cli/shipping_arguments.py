"""The arguments of `export` and `publish`."""

from pathlib import Path
from typing import Any

from tooltune.cli.arguments import add_command


def add_shipping_commands(commands: Any) -> None:
    export = add_command(
        commands, "export", "shipping:export", "write a checked adapter, merged model or GGUF, with its card"
    )
    export.add_argument("run", metavar="RUN")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")

    publish = add_command(commands, "publish", "shipping:publish", "upload an export to the Hugging Face Hub")
    publish.add_argument("run", metavar="RUN", help="a run folder, or a finished export")
    publish.add_argument("repo_id", metavar="REPO_ID")
    publish.add_argument("--public", action="store_true", help="the default is private")
    publish.add_argument("--dry-run", action="store_true", help="list what would be sent, and send nothing")
    for command in (export, publish):
        command.add_argument("--merge", action="store_true", help="merge the adapter into the base model")
        command.add_argument(
            "--tolerance", type=float, metavar="SHARE", help="of sample prompts whose calls may differ"
        )
        command.add_argument(
            "--base-model", metavar="ORG/NAME", help="the public name of a base model in a local folder"
        )
        command.add_argument(
            "--gguf", metavar="TYPE", help="also write model.gguf and Ollama's Modelfile: f16, q8_0, q4_k_m, ..."
        )
        command.add_argument(
            "--traces", type=Path, metavar="FILE", help="check the GGUF on these, and pin their tools for Ollama"
        )
        command.add_argument("--no-pin-tools", action="store_true", help="keep your tools' text out of the Modelfile")
        command.add_argument("--no-runtime-check", action="store_true", help="do not start llama.cpp or Ollama")
        command.add_argument("--trust-remote-code", action="store_true", help="let the base model run its own code")
