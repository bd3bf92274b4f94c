"""The training benchmark compares like with like. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

from benchmarks import stock_trl, train_speed, workloads
from benchmarks.train_speed import OURS, SHARING_OFF, Arm
from tests.test_flash import reference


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
