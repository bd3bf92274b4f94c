"""The run folder: its record, its locks, and what a kill or a full disk leaves of it."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests import forked, tiny
from tooltune.errors import is_disk_full
from tooltune.evaluation.engine import Evaluator
from tooltune.inference import models
from tooltune.store import runs
from tooltune.store.records import LossPoint, RunRecord, Status
from tooltune.store.runs import Run
from tooltune.training.trainer import TreeTrainer
from tooltune.utils import files

ROOT = Path(__file__).parents[2]
STORED = [*ROOT.glob("recipes/results/**/metrics.json"), *ROOT.glob("tests/fixtures/v1/**/metrics.json")]


@pytest.fixture
def short(quick):
    return [*quick, "eval=none", "trainer.max_steps=2", "trainer.save_steps=1"]


def test_a_record_is_written_back_as_it_was_read():
    assert len(STORED) > 10
    for file in STORED:
        stored = json.loads(file.read_text()) | {"from_a_later_release": [1]}
        assert RunRecord.model_validate(stored).to_json() == stored, file


def test_a_damaged_record_is_refused_by_its_key(cli):
    Path("run").mkdir()
    Path("run/metrics.json").write_text(json.dumps({"format_version": 1, "evals": [{"name": "test-base"}]}))
    assert "damaged at evals.0.benchmark" in cli("report", "run", code=2).err


def test_an_evaluation_during_training_loses_nothing_of_either(cli, tuned, lessons, monkeypatch):
    shutil.copytree(tuned, "run")
    training = Run.open("run")
    training.record.status = Status.RUNNING
    training.save()
    score = Evaluator.score

    def score_while_training_goes_on(*arguments):
        training.record.history += (LossPoint(update=999, epoch=2, loss=0.5, learning_rate=0),)
        training.record.best = training.record.best.model_copy(update={"epoch": 2})
        training.record.status = Status.FINISHED
        training.save()
        return score(*arguments)

    monkeypatch.setattr(Evaluator, "score", score_while_training_goes_on)
    cli("eval", "run", f"eval.path={lessons}", "eval.max_new_tokens=4")
    after_eval = tiny.metrics("run")
    assert (after_eval["status"], after_eval["best"]["epoch"], after_eval["history"][-1]["step"]) == (
        "finished",
        2,
        999,
    )
    training.save()
    assert tiny.metrics("run") == after_eval and len(after_eval["evals"]) == 1


def test_a_newer_adapter_is_never_scored_under_the_older_ones_name(cli, tuned, lessons, monkeypatch):
    shutil.copytree(tuned, "run")
    load = models.load

    def load_after_the_next_epoch(*arguments):
        newer = {name: 2 * weight for name, weight in tiny.weights(tuned).items()}
        save_file(newer, "run/adapter/adapter_model.safetensors")
        return load(*arguments)

    monkeypatch.setattr(models, "load", load_after_the_next_epoch)
    assert "was replaced" in cli("eval", "run", f"eval.path={lessons}", code=1).err
    assert tiny.metrics("run") == tiny.metrics(tuned)


def test_a_folder_in_training_is_refused_to_a_second_command(cli, short, tmp_path, monkeypatch):
    save = TreeTrainer.save_checkpoint
    refusals = []

    def save_and_try_another(trainer):
        save(trainer)
        refusals.append(forked.run("train", "resume=run", cwd=tmp_path, code=2).stderr)

    with monkeypatch.context() as patch:
        patch.setattr(TreeTrainer, "save_checkpoint", save_and_try_another)
        cli("train", *short, "output_dir=run")
    assert refusals == [
        "error: run is in use by another process. It is training there. Wait for it to end, or stop it first.\n"
    ]

    with runs.Claim() as first_resume:
        first_resume.take(Path("run"), "training", "")
        assert "in use by another process" in cli("train", "resume=run", code=2).err
    cli("train", "resume=run")


@pytest.mark.parametrize("going_on", ["resume", "reuse"])
def test_a_run_that_was_killed_right_after_its_settings_goes_on(cli, short, monkeypatch, going_on):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runs, "write_json", killed)
        cli("train", *short, "lora.r=3", "output_dir=run", code=130)
    assert [path.name for path in Path("run").glob("[!.]*")] == ["config.yaml"]
    cli("train", *(["resume=run"] if going_on == "resume" else [*short, "lora.r=3", "output_dir=run"]))
    assert tiny.metrics("run")["status"] == "finished"
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["r"] == 3


def test_a_users_own_config_file_is_never_overwritten(cli, short):
    Path("mine").mkdir()
    for text in ("lora: {r: 3}\n", "# Mine.\n" + cli("train", "output_dir=mine", "--cfg", "job").out):
        Path("mine/config.yaml").write_text(text)
        assert "already in use" in cli("train", *short, "output_dir=mine", code=2).err
        assert Path("mine/config.yaml").read_text() == text


def test_a_librarys_own_error_is_put_down_to_the_disk_only_if_that_is_full(tmp_path, monkeypatch):
    error = RuntimeError("unexpected pos 704 vs 598")
    assert not is_disk_full(error, tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert is_disk_full(error, tmp_path)
    assert not is_disk_full(error, tmp_path / "gone")
    monkeypatch.setattr(os, "access", lambda *_: False)  # As on a read-only image.
    assert not is_disk_full(error, tmp_path)


def test_a_full_disk_gives_one_message_and_a_run_that_resumes(cli, short, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    step = TreeTrainer.training_step
    with monkeypatch.context() as patch:

        def step_and_fill_the_disk(trainer, *arguments, **options):
            if trainer.state.global_step == 1:
                patch.setattr(files, "atomic_file", no_room)
                patch.setattr(torch, "save", no_room)
            return step(trainer, *arguments, **options)

        patch.setattr(TreeTrainer, "training_step", step_and_fill_the_disk)
        err = cli("train", *short, "output_dir=run", code=1).err
        assert err.endswith("error: The disk is full. Free some space, then go on with: tooltune train resume=run\n")
        assert "The disk is full" in cli("report", "run", code=1).err
    cli("train", "resume=run")
    assert (tiny.metrics("run")["status"], tiny.metrics("run")["best"]["step"]) == ("finished", 2)
