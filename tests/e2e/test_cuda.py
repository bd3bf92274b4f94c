"""The commands on a GPU, where the defaults are bf16 and other kernels. Run them with `pytest -m gpu`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch

from tests import tiny
from tests.gradients import forking_model
from tests.training.test_calibration import only_calls  # noqa: F401
from tests.training.test_default_run import native, plain  # noqa: F401
from tests.training.test_dpo import PAIRS
from tests.training.test_retention import able  # noqa: F401
from tooltune.inference.batch import Row
from tooltune.inference.decoding import decode
from tooltune.inference.model_setup import for_inference
from tooltune.inference.prefix_cache import PrefixCache
from tooltune.training import calibration

pytestmark = pytest.mark.gpu


def launch(config, ranks, *words, cwd):
    file = Path(__file__).parents[2] / f"conf/accelerate/{config}.yaml"
    options = ["--config_file", file, "--num_processes", ranks, "--main_process_port", tiny.free_port()]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "-m", "tooltune", *words]
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)


def right_steps(cli, source, lessons):
    cli("eval", source, f"eval.path={lessons}", "output_dir=scores")
    return tiny.metrics("scores")["evals"][0]["categories"]["own"]["strict"]


@pytest.mark.parametrize("merge", [[], ["--merge"]], ids=["adapter", "merged"])
def test_what_was_learnt_is_exported_and_scored(cli, model, tuned, lessons, merge):
    Path(model.name).symlink_to(model)  # An export names a local base model without its path.
    assert tiny.metrics(tuned)["dtype"] == "bfloat16"
    assert "5 of 5 replies have the same calls" in cli("export", tuned, "-o", "out", *merge).out
    assert right_steps(cli, "out", lessons) == 7


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora(cli, model, lessons, tmp_path, bits):
    cli("export", tiny.train_by_heart(model, lessons, tmp_path / "run", bits=bits), "-o", "out", "--merge")
    assert right_steps(cli, "out", lessons) == 7


def test_a_copied_adapter_passes_its_check_although_its_replies_hang_on_rounding(cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", ".", dirs_exist_ok=True)
    assert "Not compared" in cli("export", "native", "-o", "out").out


def test_replay_and_calibration(cli, only_calls, able, monkeypatch):  # noqa: F811
    rises, undo_rise = [], calibration.undo_rise
    monkeypatch.setattr(calibration, "undo_rise", lambda *given: rises.append(undo_rise(*given)) or rises[-1])
    cli(*only_calls, "kl.null_space=4", "output_dir=run")
    assert rises and all(left <= max(found, 0) for found, left in rises)
    assert json.loads(Path("run/checkpoints", calibration.FILE).read_text())["log_odds"]


def test_dpo(cli, tuned):
    data = [f"data.path={tiny.write('pairs.jsonl', PAIRS[:4])}", "data.decontaminate=false", "eval=none"]
    length = ["trainer.max_steps=8", "trainer.logging_steps=1", "trainer.learning_rate=1e-3"]
    cli("train", "method=dpo", f"model.adapter={tuned}", *data, *length, "output_dir=run")
    first, *_, last = tiny.metrics("run")["history"]
    assert last["loss"] < first["loss"] - 0.05


def test_large_batches_decode_as_single_rows_do():
    model, rng = forking_model("llama").to("cuda").eval(), Random(0)
    starts = [rng.choices(range(3, 64), k=300) for _ in range(2)]
    rows = [Row(starts[n % 9 == 0] + rng.choices(range(3, 64), k=rng.randint(1, 30)), 4) for n in range(300)]
    with for_inference(model):
        list(decode(model, rows, [], None, PrefixCache()))
    for row in rows[::10]:
        ids = torch.tensor([row.prompt], device="cuda")
        assert row.text == model.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=None)[0].tolist()


@pytest.mark.parametrize(("config", "ranks"), [("fsdp2", 1), ("fsdp2", 2), ("ddp", 2)])
def test_a_launch_trains_and_scores(quick, tmp_path, config, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    done = launch(config, ranks, "train", *quick, "eval.limit=1", "output_dir=run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    found = tiny.metrics(tmp_path / "run")
    assert len(found["evals"]) == 5 and "scoring_failures" not in found, done.stderr[-4000:]


def test_more_ranks_than_gpus_are_refused(quick, tmp_path):
    done = launch("ddp", torch.cuda.device_count() + 1, "train", *quick, cwd=tmp_path)
    assert done.returncode and "Lower --num_processes" in done.stderr
