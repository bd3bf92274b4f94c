import gc
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

# Two test workers share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from filelock import FileLock

from tests import tiny
from tooltune.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        capsys.readouterr()
        try:
            found = main([str(word) for word in words])
        except SystemExit as stop:
            found = stop.code
        result = Result(found, *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return run


@pytest.fixture
def warned(caplog, monkeypatch):
    """Tells whether tooltune has logged a text that matches a pattern."""
    monkeypatch.setattr(logging.getLogger("tooltune"), "propagate", True)
    return lambda pattern: re.search(pattern, caplog.text) is not None


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("TOOLTUNE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TOOLTUNE_TEST_DATA does not name the folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a folder once for all test workers."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base

    def build(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name)
        return root / name

    return build


@pytest.fixture(scope="session")
def model(once):
    return once("tiny-chat", tiny.save_model)


@pytest.fixture(scope="session")
def lessons(once):
    return once("lessons.jsonl", lambda path: tiny.write(path, tiny.LESSONS))


@pytest.fixture(scope="session")
def tuned(once, model, lessons):
    """A run in which the tiny model learned the lessons by heart. Tests must not write in it."""
    run = once("tuned", lambda path: tiny.train_by_heart(model, lessons, path))
    assert json.loads((run / "metrics.json").read_text())["status"] == "finished"
    return run


@pytest.fixture
def quick(model, lessons):
    """The overrides for a training run of a few seconds."""
    data = [f"data.path={lessons}", "data.decontaminate=false", "data.validation=0"]
    length = ["trainer.num_train_epochs=2", "trainer.per_device_train_batch_size=4"]
    return [f"model.name={model}", *data, *length, "eval.max_new_tokens=12"]


def pytest_configure(config):
    # All other tests expect a CPU's precision, and some start two ranks.
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    # Each training run collects garbage several times, and looking through all that is imported takes half a second.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and `-m gpu`")
