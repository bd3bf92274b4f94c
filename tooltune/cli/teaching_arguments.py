"""The arguments of `sample`."""

from pathlib import Path

from tooltune.cli.arguments import MODEL_HELP, TOOLS_HELP, Commands, add_command, count


def add_teaching_commands(commands: Commands) -> None:
    summary = "try each task several times, and write the successes and preference pairs"
    epilog = "Repeat the command to go on after a stop, or with more attempts."
    add = add_command(commands, "sample", "teaching:sample", summary, epilog=epilog).add_argument
    add("run", metavar="RUN", help=MODEL_HELP)
    add("tasks", metavar="TASKS", help="traces in any format that tooltune reads")
    add("-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="the distinct successes, as traces")
    add("--pairs", type=Path, metavar="FILE", help="write a pair for each failure, for method=dpo")
    add("--tools", metavar="TOOLS", help=f"run these, and not the recorded results: {TOOLS_HELP}")
    add("--tool-timeout", type=count, default=30, metavar="SECONDS", help="for one call (default: 30)")
    add("--attempts", type=count, default=4, metavar="K", help="at each task (default: 4)")
    add("--temperature", type=float, default=1.0, help="(default: 1)")
    add("--seed", type=int, default=0)
    add("--max-new-tokens", type=count, default=512, metavar="N", help="in one reply (default: 512)")
    add("--batch-size", type=count, default=32, metavar="N", help="attempts under way at once (default: 32)")
    add("--bfcl-dir", metavar="DIR", help="BFCL's data, for a machine with no package index")
    add("--trust-remote-code", action="store_true", help="let the base model run its own code")
