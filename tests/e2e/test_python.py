"""The Python interface does what the command line does."""

import inspect
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from datasets import Dataset

import tooltune
from tests import tiny
from tooltune.exporting.export import Options
from tooltune.training.trainer import TreeTrainer
from tooltune.utils.files import dumps

# Neither Hydra nor a table may change this text.
ODD = tiny.trace([tiny.NOTE], tiny.user("Note ${oc.env:HOME}"), tiny.calls(("save_note", {"text": "007 ${x}"})))
ROWS = [trace.to_json() for trace in [*tiny.LESSONS, ODD]]


@pytest.fixture
def settings(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOLTUNE_CACHE", str(tmp_path / "cache"))
    trainer = {"max_steps": 2, "per_device_train_batch_size": 3, "save_steps": 1}
    return {"model": {"name": model}, "trainer": trainer, "eval": {"enabled": False}}


def data(path):
    return {"path": path, "decontaminate": False}


def same_weights(first, second):
    return all(torch.equal(value, tiny.weights(second)[name]) for name, value in tiny.weights(first).items())


def test_paths_rows_and_a_dataset_train_as_the_command_does(cli, settings, model):
    file = tiny.write("rows.jsonl", ROWS)
    trainer = [f"trainer.{key}={value}" for key, value in settings["trainer"].items()]
    cli(
        "train",
        f"model.name={model}",
        f"data.path={file}",
        "data.decontaminate=false",
        *trainer,
        "eval=none",
        "output_dir=cli",
    )
    as_strings = Dataset.from_list([{key: dumps(value) for key, value in row.items()} for row in ROWS])
    for name, path in {"path": file, "tuple": (file,), "rows": ROWS, "dataset": as_strings}.items():
        run = tooltune.train(**settings, data=data(path), output_dir=Path(name))
        assert run == Path(name) and same_weights(run, "cli"), name


@pytest.mark.parametrize("way", ["python", "python with the rows again", "command"])
def test_a_run_on_rows_resumes_by_its_folder_alone(cli, settings, monkeypatch, way):
    settings["eval"] = {"path": ROWS[2:3], "max_new_tokens": 2}
    tooltune.train(**settings, data=data(ROWS), output_dir="whole")
    step = TreeTrainer.training_step

    def interrupted(trainer, *arguments, **options):
        if trainer.state.global_step == 1:
            raise KeyboardInterrupt
        return step(trainer, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TreeTrainer, "training_step", interrupted)
        tooltune.train(**settings, data=data(ROWS), output_dir="broken")
    shutil.rmtree("cache")
    if way == "command":
        cli("train", "resume=broken")
    else:
        again = {"data": data(ROWS)} if "again" in way else {}
        assert tooltune.train(resume=Path("broken"), **again) == Path("broken")
    assert same_weights("broken", "whole") and tiny.metrics("broken")["evals"] == tiny.metrics("whole")["evals"]
    with pytest.raises(tooltune.UsageError, match="other settings: data.path"):
        tooltune.train(resume="broken", data={"path": ROWS[1:]})


def test_evaluate_takes_paths_and_rows(tuned, lessons, tmp_path):
    for number, path in enumerate([lessons, ROWS[:5]]):
        folder = tooltune.evaluate(tuned, eval={"path": path, "max_new_tokens": 80}, output_dir=tmp_path / str(number))
        assert tiny.metrics(folder)["evals"][0]["categories"]["own"]["strict"] == 7


def test_export_writes_what_the_command_does(cli, tuned):
    cli("export", tuned, "-o", "by-command", "--merge")
    folder = tooltune.export(tuned, Path("by-python"), merge=True)
    written = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert "model.safetensors" in written
    assert written == {file.name: file.read_bytes() for file in Path("by-command").iterdir()}
    with pytest.raises(tooltune.UsageError, match="q9"):
        tooltune.export(tuned, "other", gguf="q9")


def test_export_takes_every_option_of_the_command():
    keywords = inspect.signature(tooltune.export).parameters
    assert {name: keywords[name].default for name in list(keywords)[2:]} == asdict(Options())
