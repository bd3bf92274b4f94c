"""The whole GPU check, offline: the `gpu` tests, then tooltune against stock TRL on a random 1.5B model."""

import argparse
import os
import subprocess
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path

# Before transformers is imported, so that it asks for no Hub kernel.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

from benchmarks import stock_trl
from benchmarks.common import report
from benchmarks.train_speed import WORKLOADS, compare
from tooltune.trace import Json

ROOT = Path(__file__).parents[1]
_TEST_SECONDS = 400
_REPEATS = 3


def gpu_test_files() -> list[Path]:
    """Only these are collected, so that the check needs none of the extras that other tests import."""
    return [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in file.read_text()]


def run_tests(folder: Path) -> str:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--durations=0", *gpu_test_files()]
    with (folder / "tests.log").open("w") as log:
        try:
            done = subprocess.run(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT, timeout=_TEST_SECONDS)
        except subprocess.TimeoutExpired:
            return f"not finished in {_TEST_SECONDS} seconds"
    return "passed" if done.returncode == 0 else "failed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder for tests.log and gpu.json")
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds toolbench/rows.json and xlam/xlam.jsonl")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    results: Json = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "transformers", "trl", "peft")},
        "flash_attention_of_trl": stock_trl.flash_attention(),
        "tests": run_tests(arguments.output),
    }
    failed = results["tests"] != "passed"
    for name, workload in WORKLOADS["cuda"].items():
        try:
            results[name] = compare(workload, arguments.data, "cuda", torch.bfloat16, _REPEATS)
        except Exception:  # The others are still worth having.
            results[name] = {"error": traceback.format_exc()}
            failed = True
        results["seconds"] = round(time.perf_counter() - started)
        report(results, arguments.output / "gpu.json")  # After each, in case the machine is taken away.
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
