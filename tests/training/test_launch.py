"""Several ranks and sweeps, in real processes."""

import json

import pytest
import torch

from tests import forked, tiny


def predictions(run):
    return {file.parent.name: tiny.read(file) for file in sorted(run.glob("eval/*/predictions.jsonl"))}


def test_two_ranks_give_the_adapter_and_the_scores_of_one(cli, quick, tmp_path):
    """Five items of unequal length, and a single item. The last step has one trace for two ranks."""
    five = tiny.write(tmp_path / "five.jsonl", tiny.LESSONS[1:])
    settings = [
        *quick,
        f"eval.path={five}",
        "eval.categories=[multiple]",
        "eval.limit=5",
        "eval.batch_size=2",
        "sharing.token_budget=150",
    ]
    cli("train", *settings, "trainer.per_device_train_batch_size=4", "output_dir=one")
    done = tiny.run(
        "train",
        *settings,
        "trainer.per_device_train_batch_size=1",
        "trainer.gradient_accumulation_steps=2",
        "output_dir=two",
        cwd=tmp_path,
        ranks=2,
    )
    one, two = tiny.weights("one"), tiny.weights("two")
    assert all((one[name] - two[name]).norm() < 1e-3 * one[name].norm() for name in one)
    assert (
        predictions(tmp_path / "one") == predictions(tmp_path / "two")
        and len(predictions(tmp_path / "two")["own-epoch-1"]) == 5
    )
    assert tiny.metrics("one")["evals"] == tiny.metrics("two")["evals"]
    assert [row["loss"] for row in tiny.metrics("two")["history"]] == pytest.approx(
        [row["loss"] for row in tiny.metrics("one")["history"]], rel=1e-4
    )
    assert done.stderr.count("Read 5 records") == done.stdout.count("Adapter: ") == 1


def test_two_ranks_score_a_single_item(tuned, tmp_path):
    single = tiny.write(tmp_path / "single.jsonl", tiny.LESSONS[2:3])
    forked.run("eval", tuned / "adapter", f"eval.path={single}", cwd=tmp_path, ranks=2)
    (run,) = (tmp_path / "runs").iterdir()
    assert [len(rows) for rows in predictions(run).values()] == [1]
    assert tiny.metrics(run)["evals"][0]["categories"]["own"]["strict"] == 1


def test_a_failed_job_does_not_end_a_sweep_on_two_ranks(quick, lessons, tmp_path):
    settings = [
        *quick,
        f"eval.path={lessons}",
        "tracker=wandb",
        "trainer.max_steps=3",
        "trainer.learning_rate=1e30,1e-3",
    ]
    done = forked.run("train", *settings, "-m", cwd=tmp_path, ranks=2, code=1)
    (sweep,) = (tmp_path / "runs").iterdir()
    first, second = (tiny.metrics(sweep / name) for name in "01")
    assert (first["status"], second["status"]) == ("failed", "finished") and first["wandb_id"] != second["wandb_id"]
    assert "failed: The loss is not finite" in done.stdout and (sweep / "report.html").exists()
    logs = [file.read_bytes() for file in sorted(sweep.glob("*/wandb/offline-run-*/*.wandb"))]
    assert len(logs) == 2 and all(sweep.name.encode() in log for log in logs)
    for logged in (
        b"learning_rate",
        b"train/loss",
        b"held-out/own/strict",
        b"held-out/errors/",
        b"held-out/failures",
        b"adapter_model.safetensors",
    ):
        assert logged in logs[1]


def test_a_launch_of_unrelated_jobs_is_refused(quick, tmp_path):
    assert "run apart" in forked.run("train", *quick, cwd=tmp_path, code=2, WORLD_SIZE="2").stderr
    alone = forked.run("train", *quick, "dry_run=true", cwd=tmp_path, ACCELERATE_MIXED_PRECISION="no")
    assert "accelerate started one process" in alone.stderr


def test_jobs_of_a_sweep_leave_nothing_behind(cli, quick):
    import gc

    from peft import PeftModel

    def models_alive():
        gc.collect()
        return sum(issubclass(type(each), PeftModel) for each in gc.get_objects())

    before = models_alive()
    out = cli("train", *quick, "eval=none", "target=hybrid,json", "-m", "output_dir=sweep").out
    assert models_alive() <= before and "target=hybrid" in out
    cli("train", *quick, "eval=none", "output_dir=alone")
    assert all(torch.equal(value, tiny.weights("alone")[name]) for name, value in tiny.weights("sweep/1").items())


def test_optuna_maximises_the_dev_score(quick, lessons, tmp_path):
    settings = [*quick, f"eval.path={lessons}", "hydra.sweeper.n_trials=2", "output_dir=sweep"]
    forked.run("train", "lr-sweep", *settings, cwd=tmp_path)
    jobs = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("sweep/*/job.json"))]
    assert len(jobs) == 2 and jobs[0]["overrides"] != jobs[1]["overrides"]
    (results,) = tmp_path.glob("sweep/.hydra/0/optimization_results.yaml")
    assert f"best_value: {max(job['score'] for job in jobs)}" in results.read_text()


def test_the_submitit_launcher(quick, tmp_path):
    (tmp_path / "train.yaml").write_text("eval: none\nlora: {r: 3}\n")
    done = forked.run(
        "train",
        "train.yaml",
        *quick,
        "hydra/launcher=submitit_local",
        "seed=1,2",
        "-m",
        "output_dir=sweep",
        cwd=tmp_path,
    )
    assert done.stdout.count("finished") == 2
    assert [json.loads(file.read_text())["r"] for file in tmp_path.glob("sweep/*/adapter/adapter_config.json")] == [
        3,
        3,
    ]
