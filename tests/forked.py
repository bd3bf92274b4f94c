"""Runs a command in processes of its own, forked from one that has done the ten seconds of imports.

A variable that a library reads as it is imported, such as HF_ENDPOINT, has no effect here. Use `tiny.run` for that.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess

from tests import tiny

COMMAND_LINE = "from tooltune.cli.main import main; raise SystemExit(main())"
_SECONDS = 280

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tooltune.cli.jobs", "tooltune.training.train"])


def run(*words, cwd=".", ranks=1, code=0, program=COMMAND_LINE, **env):
    """`program` is Python text, and gets the words as its arguments. Several ranks are set up as by torchrun."""
    words = [str(word) for word in words]
    places = _places(ranks) if ranks > 1 else [{}]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "out"), Path(folder, "err")]
        processes = [
            _context.Process(target=_start, args=(program, words, cwd, os.environ | env | place, outputs))
            for place in places
        ]
        codes = _run_to_the_end(processes)
        out, err = (file.read_text() for file in outputs)
    assert codes == [code] * ranks, err[-4000:]
    return CompletedProcess(words, code, out, err)


def _places(ranks):
    group = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": tiny.free_port(),
    }
    return [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]


def _run_to_the_end(processes):
    for process in processes:
        process.start()
    deadline = time.monotonic() + _SECONDS
    for process in processes:
        if not wait([process.sentinel], deadline - time.monotonic()):
            process.kill()
        process.join()
    return [process.exitcode for process in processes]


def _start(program, words, cwd, env, outputs):
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in env.items()})
    for stream, file in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    sys.argv = ["tooltune", *words]
    exec(program, {"__name__": "__main__"})
