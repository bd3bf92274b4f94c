"""The benchmarks compare like with like. Nothing here is timed."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import mistakes, stock_trl, train_speed, workloads
from benchmarks.train_speed import OURS, SHARING_OFF, Arm
from tests import tiny
from tests.training.test_flash import reference


def without_empty_sequences(query, key, value, bounds, _, *arguments, **options):
    """TRL rounds the number of sequences up with empty ones."""
    return reference(query, key, value, bounds.unique(), bounds.unique(), *arguments, **options)


def test_every_arm_of_the_gpu_check_learns_the_same_on_a_tiny_model(monkeypatch, tmp_path):
    monkeypatch.setattr(stock_trl, "varlen_attn", without_empty_sequences)
    monkeypatch.setattr(stock_trl, "is_flash_attn_2_available", lambda: False)
    monkeypatch.setattr(stock_trl, "is_flash_attn_3_available", lambda: False)
    monkeypatch.setitem(stock_trl._PACK_TOKENS, "cpu", 8192)
    workload = replace(train_speed.WORKLOADS["cuda"]["fixed_tools"], traces=2, per_update=2, epochs=3, model="tiny")
    data = workloads.load_data(workload, tmp_path)
    arms = [Arm(OURS), Arm(SHARING_OFF), Arm("padded", "step rows"), Arm("packed, flash", "conversations")]
    ours, *others = (train_speed.run_arm(arm, workload, data, "cpu", torch.float32) for arm in arms)
    assert ours["updates"] == 3 and ours["loss_after"] < ours["loss_before"] - 0.002
    assert [each["loss_after"] for each in others] == pytest.approx([ours["loss_after"]] * 3, abs=2e-4)


def test_the_gpu_check_and_training_need_no_library_of_servers_or_endpoints():
    """The check must start on an offline machine, to which only the libraries of training were carried."""
    absent = "import sys; sys.modules.update(dict.fromkeys(['dotenv', 'ijson', 'mcp', 'openai']))"
    program = f"{absent}; import benchmarks.gpu_check, tooltune.cli.jobs, tooltune.training.train"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_three_ways_to_go_on_get_about_equal_tokens(tuned, tmp_path, monkeypatch):
    unlearned = [replace(trace, turns=(tiny.user("Oslo and Rome?"), *trace.turns[1:])) for trace in tiny.LESSONS[1:4]]
    tasks = str(tiny.write(tmp_path / "tasks.jsonl", [*tiny.LESSONS, *unlearned]))
    words = [str(tuned), "--practice", tasks, "--held-out", tasks, "--folder", "work", "--output", "results.json"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["mistakes", *words])
    mistakes.main()
    results = json.loads((tmp_path / "results.json").read_text())
    assert 0 < results["start_passed"] < results["tasks"]
    for arm in (results["more-sft"], results["successes"]):
        one_update = arm["computed_tokens"] / arm["updates"]
        assert abs(arm["computed_tokens"] - results["dpo"]["computed_tokens"]) <= one_update
