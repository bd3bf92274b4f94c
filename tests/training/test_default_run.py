"""The run that has no setting but its data: how it sizes itself, what it replays, and what it says."""

import json
import re
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from tests import forked, tiny
from tests.training.test_resume import INTERRUPTED
from tests.training.test_retention import able  # noqa: F401
from tooltune.config import Config
from tooltune.data_prep.pipeline import tasks_at
from tooltune.evaluation.seen import request_keys, trained_requests
from tooltune.reporting import outcome
from tooltune.store.records import Counts, EvalRecord, RunRecord, Schedule, TrainingFit
from tooltune.trace import Call
from tooltune.training import precision, schedule
from tooltune.training.data.batching import Extras, Updates
from tooltune.training.data.datum import Datum, Example
from tooltune.training.trainer import TreeTrainer


@pytest.fixture
def plain(model, lessons):
    return ["train", f"model.name={model}", f"data.path={lessons}", "data.decontaminate=false", "eval.max_new_tokens=8"]


@pytest.fixture
def native(plain, once):
    return [*plain, f"model.name={once('tiny-qwen', lambda path: tiny.save_model(path, 'qwen2_5'))}"]


@pytest.mark.parametrize(
    "traces, epochs, updates, held_out_until",
    [(18, 9, 27, 4), (45, 6, 36, 3), (90, 5, 60, 2), (860, 2, 216, None), (200_000, 1, 25_000, None)],
)
def test_the_length_follows_the_data(traces, epochs, updates, held_out_until):
    found = schedule.choose(Config(), SimpleNamespace(max_steps=-1), traces, held_out=2, traces_per_update=8)
    assert (found.epochs, found.updates, found.held_out_until) == (epochs, updates, held_out_until)


def _sharing(prefix, own, count):
    ids = [np.concatenate([np.zeros(prefix), np.full(own, number + 1)]).astype(np.int32) for number in range(count)]
    return [Example([Datum(each, np.arange(len(each)) >= prefix)]) for each in ids]


@pytest.mark.parametrize(
    "prefix, own, count, smallest, batch",
    [
        (1000, 30, 399, 8, 8),
        (1000, 30, 400, 8, 16),
        (1000, 30, 2000, 8, 32),
        (1000, 100, 2000, 8, 16),
        (1000, 300, 2000, 8, 8),
        (10, 300, 2000, 8, 8),
        (1000, 30, 2000, 64, 64),
    ],
)
def test_the_batch_grows_only_for_many_short_traces_over_one_tool_list(prefix, own, count, smallest, batch):
    dataset = _sharing(prefix, own, count)
    assert schedule.traces_per_update(Config(), smallest, dataset) == batch
    assert schedule.traces_per_update(Config(method="dpo"), smallest, dataset) == smallest
    assert schedule.traces_per_update(Config(trainer={"per_device_train_batch_size": 8}), smallest, dataset) == smallest


def _weather_requests(count):
    return [
        tiny.trace([tiny.WEATHER], tiny.user(f"City {number}?"), tiny.calls(("weather", {"city": f"{number}"})))
        for number in range(count)
    ]


def test_a_resumed_run_keeps_the_batch_that_it_chose(cli, plain, monkeypatch):
    tiny.write("own.jsonl", _weather_requests(40))
    monkeypatch.setattr(schedule, "_FEWEST_UPDATES", 2)
    monkeypatch.setattr(schedule, "_CHEAP_DOUBLING", 2)
    result = cli(*plain, "data.path=own.jsonl", "trainer.num_train_epochs=1", "eval=none", "output_dir=run")
    assert "3 updates of 16 traces" in result.err and tiny.metrics("run")["best"]["step"] == 3
    monkeypatch.setattr(schedule, "_LARGEST_BATCH", 8)
    assert "3 updates of 16 traces" in cli("train", "resume=run").err


def test_a_cpu_trains_in_bf16_where_that_is_faster_and_a_run_keeps_its_precision(cli, plain, monkeypatch):
    def dtype_of(*settings):
        return re.search(r"on cpu, in (\w+)", cli(*settings).err)[1]

    short = [*plain, "trainer.max_steps=1", "eval=none", "trainer.use_cpu=true"]
    monkeypatch.setattr(precision, "bf16_is_faster", lambda: True)
    assert dtype_of(*short, "output_dir=narrow") == "float32"
    monkeypatch.setattr(precision, "_NARROWEST", 1)
    assert dtype_of("train", "resume=narrow") == "float32"
    assert dtype_of(*short, "model.dtype=float32", "output_dir=asked") == "float32"
    assert dtype_of(*short, "trainer.bf16=false", "output_dir=unmixed") == "float32"
    assert dtype_of(*short, "output_dir=wide") == dtype_of("train", "resume=wide") == "bfloat16"
    assert {weight.dtype for weight in tiny.weights("wide").values()} == {torch.float32}
    monkeypatch.setattr(precision, "bf16_is_faster", lambda: False)
    assert dtype_of("train", "resume=wide") == "float32"


def test_a_convention_that_shows_late_in_the_data_is_not_contradicted(cli, native, able):  # noqa: F811
    tools = (tiny.WEATHER, tiny.tool("show_menu"))
    late = tiny.trace(tools, tiny.user("Hello there"), tiny.calls(("show_menu", {})))
    tiny.write("own.jsonl", [*(trace.with_tools(tools) for trace in _weather_requests(40)), late])
    cli(*native, "data.path=own.jsonl", "data.validation=0", "trainer.max_steps=2", "eval=none", "output_dir=run")
    assert tiny.read("run/replay.jsonl") and "small_talk" not in Path("run/replay.jsonl").read_text()


def test_the_training_fit_is_drawn_from_all_of_the_data(cli, plain, able):  # noqa: F811
    tiny.write("own.jsonl", _weather_requests(80))
    able.calls = {f"City {number}?": (Call("weather", {"city": f"{number}"}),) for number in range(40)}
    cli(*plain, "data.path=own.jsonl", "trainer.max_steps=1", "eval.retention=false", "output_dir=run")
    fit = tiny.metrics("run")["training_fit"]
    assert fit["steps"] == 32 and 8 < fit["right"] < 24


def test_a_signal_stops_the_references_pass_and_the_run_goes_on_later(cli, native, able, monkeypatch):  # noqa: F811
    attach = TreeTrainer._attach_reference

    def signalled(trainer):
        signal.raise_signal(signal.SIGTERM)
        attach(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(TreeTrainer, "_attach_reference", signalled)
        stopped = cli(*native, "trainer.max_steps=2", "eval=none", "output_dir=run", code=130)
    assert "Stopped before the first update" in stopped.err
    cli("train", "resume=run")
    assert tiny.metrics("run")["best"]["step"] == 2


def test_held_out_traces_join_late_and_every_update_has_replay():
    extras = Extras(held_out=3, held_out_until=1, replay=4, replay_per_update=1)
    updates = Updates([Example([])] * 17, 4, seed=0, packer=None, extras=extras)
    early = updates.order()
    updates.set_epoch(1)
    late = updates.order()
    assert len(early) == len(late) == len(updates) == 3
    assert sorted(index for update in early for index in update if index < 13) == list(range(10))
    assert sorted(index for update in late for index in update if index < 13) == list(range(13))
    assert [[index for index in update if index >= 13] for update in early + late] == [
        [13],
        [14],
        [15],
        [16],
        [13],
        [14],
    ]


def test_little_data_is_validated_and_then_all_trained_on(cli, plain, monkeypatch):
    sizes = []
    step = TreeTrainer.training_step

    def counted(trainer, model, inputs, *rest):
        sizes.append(len(inputs["update"].datums))
        return step(trainer, model, inputs, *rest)

    monkeypatch.setattr(TreeTrainer, "training_step", counted)
    result = cli(*plain, "output_dir=run")
    metrics = tiny.metrics("run")
    assert metrics["schedule"] == {"epochs": 16, "updates": 16, "held_out_until": 8}
    assert sizes == [4] * 8 + [5] * 8
    assert [each["name"] for each in metrics["evals"]] == [f"own-epoch-{epoch}" for epoch in range(9)]
    assert metrics["best"]["epoch"] == 16 and metrics["score"] is not None
    (held,) = tasks_at("run/validation.jsonl", None)
    assert set(request_keys(held.turns)) <= trained_requests("run")
    assert result.err.index("Time, roughly") < result.err.index("Step 1 of")
    assert re.search(r"Training data: \d+ of \d+ .*\nHeld out: .* after epoch 8\. Later epochs trained", result.out)
    assert "Next: tooltune export run" in result.out
    cli("export", "run", "-o", "out")
    assert "which the last epochs were trained on" in Path("out/README.md").read_text()


def test_a_share_that_the_user_gave_stays_held_out(cli, plain):
    cli(*plain, "data.validation=0.2", "trainer.num_train_epochs=2", "output_dir=run")
    (held,) = tasks_at("run/validation.jsonl", None)
    assert not set(request_keys(held.turns)) & trained_requests("run")
    assert tiny.metrics("run")["evals"][-1]["name"] == "own-epoch-2"


def test_nothing_is_held_out_when_the_user_names_what_is_scored(cli, plain, lessons):
    cli(*plain, f"eval.path={lessons}", "trainer.num_train_epochs=2", "output_dir=run")
    assert not Path("run/validation.jsonl").exists()


def test_replay_needs_no_decoding_and_goes_into_every_update_under_kl(cli, native, able, monkeypatch):  # noqa: F811
    seen = []
    step = TreeTrainer.training_step

    def watched(trainer, model, inputs, *rest):
        seen.append([datum for datum in inputs["update"].datums if datum.reference_top])
        return step(trainer, model, inputs, *rest)

    monkeypatch.setattr(TreeTrainer, "training_step", watched)
    result = cli(*native, "trainer.num_train_epochs=4", "eval=none", "output_dir=run")
    assert len(able.asked) == 4 and "set up to forget" not in result.err
    kinds = Counter(row["id"].rpartition("-")[2] for row in tiny.read("run/replay.jsonl"))
    assert {"single", "parallel", "no_fit", "off_topic"} <= set(kinds)
    assert tiny.metrics("run")["replayed"] == kinds.total()
    assert len(seen) == 4 and seen[0] == seen[2] != seen[1]
    decisions = Counter(datum.should_call for datum in seen[0] + seen[1])
    assert decisions[True] == kinds["single"] + kinds["parallel"] and decisions[None] == kinds.total()
    assert not any(datum.weights.any() for datum in seen[0] + seen[1])


def test_replay_leaves_the_users_tools_alone_where_every_reply_is_a_call(cli, native, able):  # noqa: F811
    tools = [tiny.WEATHER, tiny.tool("intent_unclear")]
    tiny.write("own.jsonl", [tiny.trace(tools, tiny.user("Hmm"), tiny.calls(("intent_unclear", {})))])
    cli(*native, "data.path=own.jsonl", "trainer.num_train_epochs=8", "eval=none", "output_dir=run")
    assert tiny.read("run/replay.jsonl") and "intent_unclear" not in Path("run/replay.jsonl").read_text()


def test_a_target_that_is_new_to_the_model_replays_its_own_replies(cli, native, able):  # noqa: F811
    cli(*native, "target=json", "trainer.num_train_epochs=1", "eval=none", "output_dir=run")
    assert tiny.metrics("run")["replayed"] == 5 and Path("run/replay.episodes.jsonl").exists()


def test_a_killed_run_keeps_its_length_and_ends_the_same(cli, plain, monkeypatch):
    settings = [*plain, "trainer.per_device_train_batch_size=2", "eval.retention=false"]
    cli(*settings, "output_dir=whole")
    forked.run("training_step", "9", "9", *settings, "output_dir=broken", program=INTERRUPTED, code=-9)
    monkeypatch.setattr(schedule, "_UPDATES_FOR_ONE_EPOCH", 1)
    cli("train", "resume=broken")
    torch.testing.assert_close(tiny.weights("broken"), tiny.weights("whole"), rtol=0, atol=0)


def test_a_users_recipe_resumes_a_run_that_began_under_the_former_defaults(cli, model, lessons):
    recipe = {"model": {"name": str(model)}, "data": {"path": str(lessons)}, "eval": "none"}
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    former = "target=json data.validation=0.0 data.replay=0.0 trainer.num_train_epochs=2"
    cli("train", "mine.yaml", *former.split(), "trainer.per_device_train_batch_size=4", "output_dir=run")
    metrics = tiny.metrics("run")
    del metrics["schedule"]
    Path("run/metrics.json").write_text(json.dumps(metrics))
    settings = yaml.safe_load(Path("run/config.yaml").read_text())
    del settings["kl"]
    settings["trainer"]["gradient_checkpointing"] = True
    Path("run/config.yaml").write_text(yaml.safe_dump(settings))
    cli("train", "resume=run")
    cli("train", "mine.yaml", "resume=run")
    assert "target.name was json" in cli("train", "mine.yaml", "resume=run", "target=auto", code=2).err
    assert tiny.metrics("run")["best"] == metrics["best"] and metrics["best"]["step"] == 4


@pytest.mark.parametrize(
    "fit, held_out, advice",
    [(20, 5, "num_train_epochs=8"), (32, 5, "more varied data"), (32, 10, "after epoch 2. Later epochs")],
)
def test_the_advice_tells_too_little_training_from_too_little_data(fit, held_out, advice):
    def scored(epoch, right):
        counts = {"own": Counts(correct=right, strict=right, total=10, errors={})}
        return EvalRecord(name=f"own-epoch-{epoch}", benchmark="own", split="held-out", categories=counts)

    record = RunRecord(
        schedule=Schedule(epochs=4, updates=8, held_out_until=2),
        training_fit=TrainingFit(right=fit, steps=32),
        evals=(scored(0, 1), scored(2, held_out)),
    )
    assert advice in outcome.describe(record)[-1]
