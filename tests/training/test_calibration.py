"""Calibration, which undoes the rise in the odds of a call that data without words brings."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.training.test_default_run import native, plain  # noqa: F401
from tests.training.test_null_space import assert_a_resume_and_two_ranks_match_one_process
from tests.training.test_retention import able  # noqa: F401
from tooltune.trace import Turn
from tooltune.training import calibration, replay
from tooltune.training.calibration import FILE, undo_rise
from tooltune.training.losses.margin import log_odds


def undone(rise_of):
    weight = torch.nn.Parameter(torch.zeros(2))

    def measure():
        weight.grad = None
        rise = rise_of(weight)
        rise.backward()
        return rise.item()

    return undo_rise(measure, [weight]), weight.tolist()


def test_a_rise_is_undone_by_the_smallest_change():
    rises, weights = undone(lambda weight: 5 + weight @ torch.tensor([3.0, 4.0]))
    assert rises == pytest.approx((5, 0), abs=1e-5) and weights == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize(
    "rise_of",
    [
        lambda weight: weight.sum() - 1,
        lambda weight: 1 + 0 * weight.sum(),
        lambda weight: 1 + 1e-3 * weight[0] + weight[0] ** 2,
    ],
    ids=["a fall", "no gradient", "a step that overshoots"],
)
def test_the_weights_stay_where_no_step_would_help(rise_of):
    (found, left), weights = undone(rise_of)
    assert left == found and weights == [0, 0]


@pytest.fixture
def only_calls(native, tmp_path):  # noqa: F811
    traces = [tiny.trace([tiny.WEATHER], tiny.user(city), tiny.calls(("weather", {"city": city}))) for city in "ABCD"]
    # With nothing else to hold it, the odds of a call are sure to rise.
    free = ["kl.null_space=0", "kl.margin_weight=0", "kl.weight=1e-6", "trainer.learning_rate=3e-3"]
    data = tiny.write(tmp_path / "calls.jsonl", traces)
    return [*native, *free, f"data.path={data}", "trainer.num_train_epochs=3", "eval=none"]


def test_the_saved_adapter_is_no_readier_to_call_than_its_base(cli, only_calls, able, monkeypatch):  # noqa: F811
    kinds = {}
    made = replay.calibration_probes
    monkeypatch.setattr(replay, "calibration_probes", lambda *facts: kinds.update(made(*facts)) or kinds)
    cli(*only_calls, "output_dir=run")
    cli(*only_calls, "kl.calibrate=false", "output_dir=free")

    @torch.no_grad()
    def odds(model, probes):
        logits = [model(input_ids=torch.tensor(each.inputs[None]).long()).logits[0, -1] for each in probes]
        return log_odds(torch.stack(logits).log_softmax(-1)[:, probes[0].labels[0]]).mean().item()

    def base():
        return AutoModelForCausalLM.from_pretrained(tiny.metrics("run")["model"]["name"])

    before = {kind: odds(base(), probes) for kind, probes in kinds.items()}
    assert json.loads(Path("run/checkpoints", FILE).read_text()) == {"log_odds": pytest.approx(before, abs=1e-3)}
    calibrated, free = (
        [odds(PeftModel.from_pretrained(base(), f"{run}/adapter"), kinds[kind]) - before[kind] for kind in kinds]
        for run in ("run", "free")
    )
    assert len(kinds) == 2 and abs(max(calibrated)) <= 0.05 and min(free) > 0.1


def test_a_rise_on_one_kind_is_undone_although_the_other_has_fallen(cli, only_calls, able, monkeypatch):  # noqa: F811
    rises = []
    monkeypatch.setattr(calibration, "undo_rise", lambda *given: rises.append(undo_rise(*given)) or rises[-1])
    at_the_start = calibration.read_json

    def with_the_first_far_higher(file):
        before = at_the_start(file)["log_odds"]
        return {"log_odds": before | {"that no tool fits": 100}}

    monkeypatch.setattr(calibration, "read_json", with_the_first_far_higher)
    cli(*only_calls, "output_dir=run")
    (unfit, _), (lacking, left) = rises
    assert unfit < -50 and lacking > 0.1 and abs(left) <= 0.05


def test_data_that_calls_although_a_value_is_lacking_is_not_contradicted(cli, native, able):  # noqa: F811
    hello = replace(tiny.WEATHER, name="greeting")
    asked = [tiny.trace([hello], tiny.user(city), tiny.calls(("greeting", {"city": city}))) for city in "ABCD"]
    cli(*native, f"data.path={tiny.write('hello.jsonl', asked)}", "trainer.max_steps=1", "eval=none", "output_dir=run")
    assert list(json.loads(Path("run/checkpoints", FILE).read_text())["log_odds"]) == ["that no tool fits"]


def test_each_epoch_that_a_score_may_choose_is_calibrated(cli, only_calls, able, lessons, monkeypatch):  # noqa: F811
    rises = []
    monkeypatch.setattr(calibration, "undo_rise", lambda *given: rises.append(undo_rise(*given)) or rises[-1])
    cli(*only_calls, "output_dir=last")
    assert len(rises) == 2
    scored = [setting for setting in only_calls if setting != "eval=none"]
    cli(*scored, f"eval.path={lessons}", "eval.retention=false", "output_dir=best")
    assert len(rises) == 2 * (1 + 3) and all(left <= 0.05 for _, left in rises)


@pytest.mark.parametrize("in_words, is_calibrated", [(1, True), (2, False)])
def test_only_a_real_share_of_words_is_left_to_teach_when_to_call(cli, native, able, in_words, is_calibrated):  # noqa: F811
    replies = [Turn("assistant", "No.")] * in_words + [tiny.calls(("weather", {"city": "Oslo"}))] * (10 - in_words)
    asked = [tiny.trace([tiny.WEATHER], tiny.user(f"Oslo on day {day}"), reply) for day, reply in enumerate(replies)]
    cli(*native, f"data.path={tiny.write('ten.jsonl', asked)}", "trainer.max_steps=1", "eval=none", "output_dir=run")
    assert tiny.metrics("run")["replayed"] and Path("run/checkpoints", FILE).exists() == is_calibrated


def test_two_ranks_and_a_resume_calibrate_alike(only_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_a_resume_and_two_ranks_match_one_process(only_calls, traces_per_update=4)
