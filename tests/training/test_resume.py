import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml

from tests import forked, tiny
from tooltune.utils.files import file_digest

# The real command, which sends itself a signal at a chosen point so that the test does not race with it.
INTERRUPTED = """
import os, sys
from tooltune.cli.main import main
from tooltune.training.trainer import TreeTrainer
method, step, number, *words = sys.argv[1:]
real = getattr(TreeTrainer, method)
def interrupted(self, *arguments, **options):
    if self.state.global_step == int(step):
        os.kill(os.getpid(), int(number))
    return real(self, *arguments, **options)
setattr(TreeTrainer, method, interrupted)
sys.exit(main(words))
"""


@pytest.fixture
def settings(quick, lessons):
    training = [
        "trainer.max_steps=8",
        "trainer.per_device_train_batch_size=2",
        "trainer.save_steps=2",
        "trainer.logging_steps=1",
    ]
    return [*quick, *training, "lora.lora_dropout=0.1", f"eval.path={lessons}"]


@pytest.mark.parametrize(
    ("method", "step", "number", "newest", "tracker"),
    [
        ("training_step", 4, signal.SIGKILL, 4, "wandb"),
        ("_save_rng_state", 4, signal.SIGKILL, 3, "none"),
        ("training_step", 5, signal.SIGTERM, 6, "none"),
        ("training_step", 0, signal.SIGINT, 1, "none"),
    ],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(cli, settings, tmp_path, method, step, number, newest, tracker):
    cli("train", *settings, "output_dir=whole")
    words = [method, str(step), str(int(number)), "train", *settings, f"tracker={tracker}", "output_dir=broken"]
    forked.run(*words, program=INTERRUPTED, code=-9 if number == signal.SIGKILL else 130)
    assert max(path.name for path in Path("broken/checkpoints").glob("checkpoint-*")) == f"checkpoint-{newest}"
    before = tiny.metrics("broken")
    if tracker == "wandb":
        forked.run("train", "resume=broken", cwd=tmp_path)
        assert {path.name for path in Path("broken").glob("wandb/offline-run-*/*.wandb")} == {
            f"run-{before['wandb_id']}.wandb"
        }
    else:
        cli("train", "resume=broken")
    whole, resumed = tiny.metrics("whole"), tiny.metrics("broken")
    assert all(torch.equal(value, tiny.weights("broken")[name]) for name, value in tiny.weights("whole").items())
    assert (resumed["best"], resumed["evals"], resumed["status"]) == (whole["best"], whole["evals"], "finished")
    assert [row for row in resumed["history"] if row["step"] != newest] == [
        row for row in whole["history"] if row["step"] != newest
    ]


def test_changed_settings_or_data_are_refused_by_name(cli, settings, lessons):
    shutil.copy(lessons, "mine.jsonl")
    cli("train", *settings, "data.path=mine.jsonl", "output_dir=run")
    assert "lora.r was 16 and is now 8" in cli("train", "resume=run", "lora.r=8", code=2).err
    assert "traces per step 2" in cli("train", "resume=run", "trainer.per_device_train_batch_size=3", code=2).err
    before = Path("run/adapter/adapter_model.safetensors").read_bytes()
    cli("train", "resume=run")
    assert Path("run/adapter/adapter_model.safetensors").read_bytes() == before
    tiny.write("mine.jsonl", tiny.LESSONS[1:])
    assert "mine.jsonl has changed" in cli("train", "resume=run", code=2).err


@pytest.mark.parametrize("history", ["as it began", "project moved", "run moved"])
def test_relative_paths_are_found_from_any_directory(cli, model, lessons, tmp_path, monkeypatch, history):
    project = tmp_path / "project"
    shutil.copytree(model, project / "base")
    shutil.copy(lessons, project / "mine.jsonl")
    monkeypatch.chdir(project)
    paths = ["model.name=base", "data.path=mine.jsonl", "eval.path=mine.jsonl", "output_dir=runs/first"]
    cli("train", *paths, "data.decontaminate=false", "trainer.max_steps=1", "eval.max_new_tokens=2")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    tiny.write(elsewhere / "mine.jsonl", tiny.LESSONS[:1])
    monkeypatch.chdir(elsewhere)

    run = project / "runs/first"
    if history == "project moved":
        run = project.rename(tmp_path / "renamed") / "runs/first"
    if history == "run moved":
        run = run.rename(tmp_path / "kept")
    cli("train", f"resume={os.path.relpath(run)}")
    assert tiny.metrics(run)["status"] == "finished"
    assert Path.cwd() == elsewhere and [path.name for path in elsewhere.iterdir()] == ["mine.jsonl"]


@pytest.fixture
def released(cli, tmp_path):
    """Puts the first release's stopped run in the working directory, and gives its record to alter."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path, dirs_exist_ok=True)
    return tiny.metrics("stopped")


def test_a_released_run_goes_on_with_the_held_out_file_that_it_read(cli, released):
    Path("folder").mkdir()
    traces = tiny.read("traces.jsonl")
    files = [tiny.write("folder/test.jsonl", traces[:2]), tiny.write("folder/train.jsonl", traces[2:])]
    released["inputs"][0] |= {"name": "folder", "sha256": {str(file): file_digest(file) for file in files}}
    Path("stopped/metrics.json").write_text(json.dumps(released))
    settings = yaml.safe_load(Path("stopped/config.yaml").read_text())
    settings["data"]["path"] = "folder"
    Path("stopped/config.yaml").write_text(yaml.safe_dump(settings))
    err = cli("train", "resume=stopped").err
    assert f"Read {len(traces)} records" in err and "other tokens" not in err


@pytest.mark.parametrize(
    ("edition", "code", "said"), [(2, 0, "now give other tokens"), (3, 2, "began with token hash")]
)
def test_other_tokens_from_the_same_files_are_refused_but_for_a_released_run(cli, released, edition, code, said):
    Path("stopped/metrics.json").write_text(json.dumps(released | {"token_hash": "0", "data_edition": edition}))
    assert said in cli("train", "resume=stopped", code=code).err


SIGNALLED_WHILE_SCORING = """
import os, signal, sys
from tooltune.cli.main import main
from tooltune.inference.batch import DecodingBatch
from tooltune.training.trainer import TreeTrainer
step, train = DecodingBatch.step, TreeTrainer.training_step
def signalled(self):
    print("A token.", flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
    step(self)
def arm(*arguments):
    DecodingBatch.step = signalled
    return train(*arguments)
TreeTrainer.training_step = arm
sys.exit(main(sys.argv[1:]))
"""


def test_sigterm_while_scoring_stops_at_the_next_token_and_loses_nothing(cli, settings):
    cli("train", *settings, "output_dir=whole")
    done = forked.run("train", *settings, "output_dir=broken", program=SIGNALLED_WHILE_SCORING, code=130)
    assert done.stdout.count("A token.") == 1 and "resume=" in done.stderr
    cli("train", "resume=broken")
    torch.testing.assert_close(tiny.weights("broken"), tiny.weights("whole"), rtol=0, atol=0)
    assert tiny.metrics("broken")["evals"] == tiny.metrics("whole")["evals"]
