"""How often a GGUF makes its adapter's calls in llama.cpp and Ollama, on every step that its run held out.

python -m benchmarks.runtimes RUN EXPORT [--output FILE]
"""

import argparse
import dataclasses
import sys
from pathlib import Path

from benchmarks.common import report
from tooltune.config import ModelConfig, TargetConfig
from tooltune.data_prep.pipeline import traces_at
from tooltune.exporting.comparison import references
from tooltune.exporting.runtime_checks import check_runtimes
from tooltune.exporting.samples import Samples
from tooltune.inference import adapters, models
from tooltune.inference.local import LocalSource

CONTEXT = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run that was trained with data.validation")
    parser.add_argument("export", type=Path, help="its export with --gguf")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()

    spec = adapters.find(str(arguments.run), ModelConfig(), TargetConfig())
    loaded = models.load(spec)
    held_out = traces_at(arguments.run / "validation.jsonl")
    steps = Samples(held_out, own=True).steps(loaded.fmt, count=sys.maxsize)
    with LocalSource(loaded, batch_size=16).open() as policy:
        wanted = references(loaded, policy, steps)
    checks = check_runtimes(arguments.export, loaded.fmt, wanted, CONTEXT)
    results = {
        "model": spec.model.name,
        "target": spec.target.name,
        "held_out_traces": len(held_out),
        "steps": len(steps),
        "steps_where_the_adapter_calls": sum(bool(step.reply.calls) for step in wanted),
        "runtimes": [dataclasses.asdict(check) for check in checks],
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
