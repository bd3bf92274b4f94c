"""What the benchmarks share: fresh processes, peak memory, and the machine's description."""

import json
import multiprocessing
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Runs in a new process, so that neither memory nor warmed caches carry over."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """Linux only. getrusage would count the parent's peak too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def rounded(interval: tuple[float, float]) -> list[float]:
    return [round(end, 3) for end in interval]


def report(results: dict[str, Any], path: Path | None) -> None:
    """Prints the results with the processor that gave them, and writes them to `path`."""
    about = Path("/proc/cpuinfo").read_text()
    names = re.findall(r"model name\s*: (.*)", about) or [platform.machine()]
    instructions = [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in about.split()]
    machine = {"cpu": names[0], "instructions": instructions, "cores": len(os.sched_getaffinity(0))}
    text = json.dumps(machine | results, indent=2)
    print(text)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
