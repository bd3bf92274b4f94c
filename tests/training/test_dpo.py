"""`method=dpo`, against TRL's own trainer, and through the whole command."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer

import tooltune
from tests import forked, gradients, tiny
from tests.tiny import calls
from tests.training.test_distributed import assert_same_adapters, with_fsdp
from tooltune.config import Config, SharingConfig
from tooltune.ranks import Ranks
from tooltune.trace import Turn
from tooltune.training.args import trainer_args
from tooltune.training.data.datum import Datum, Example
from tooltune.training.losses.dpo import PAIR_LOSSES
from tooltune.training.losses.reference import Reference
from tooltune.training.trainer import TreeTrainer

ROME = calls(("weather", {"city": "Rome"}))
PAIRS = [
    replace(tiny.LESSONS[2], rejected=ROME),
    replace(tiny.LESSONS[2], rejected=Turn("assistant", "Sunny.")),
    replace(tiny.LESSONS[3], rejected=ROME),
    replace(tiny.LESSONS[1], rejected=ROME),
    replace(tiny.LESSONS[4], rejected=calls(("no_such_tool", {"text": 1}))),
]


def random_rows():
    """Pairs over three prompts with a common start. Some share their chosen side, and some sides start alike."""
    rng = Random(0)

    def tokens(least, most):
        return rng.choices(range(3, 64), k=rng.randint(least, most))

    start = tokens(40, 40)
    prompts = [(start + tokens(2, 9), tokens(3, 8)) for _ in range(3)]
    return [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": chosen[: number % 3] + tokens(1, 7)}
        for number, (prompt, chosen) in enumerate([*prompts, *prompts, prompts[0]])
    ]


def as_pair(row):
    sides = [np.array(row["prompt_ids"] + row[key], np.int32) for key in ("chosen_ids", "rejected_ids")]
    chosen, rejected = (Datum(ids, np.arange(len(ids)) >= len(row["prompt_ids"])) for ids in sides)
    return Example([replace(chosen, rejected=rejected)])


class Stock(DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


class Spy(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients.append(gradients.gradient(model))


def three_updates(make_trainer, model, folder, **options):
    """After the first, the model differs from its reference, and the losses differ from each other."""
    common = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "logging_steps": 1}
    common |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "activation_checkpointing": False}
    common |= {"per_device_train_batch_size": 7, "lr_scheduler_type": "linear", "warmup_steps": 0}
    trainer = make_trainer(deepcopy(model), folder, common | options)
    trainer.add_callback(spy := Spy())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return list(zip(losses, spy.gradients, strict=True)), trainer


@pytest.mark.parametrize(
    "kind, options, sharing",
    [
        *(("llama", {"loss_type": [name], "label_smoothing": 0.1, "beta": 0.3}, {}) for name in PAIR_LOSSES),
        ("llama", {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 0.4]}, {"token_budget": 40}),
        ("llama", {"loss_type": ["sigmoid", "sft"]}, {"enabled": False, "token_budget": 160}),
        *(
            (kind, {"loss_type": ["sigmoid"], "activation_checkpointing": checkpointing}, {"token_budget": 20})
            for kind in gradients.FORKING
            for checkpointing in (False, True)
        ),
    ],
    ids=str,
)
def test_loss_and_gradients_are_those_of_stock_dpo(tmp_path, kind, options, sharing):
    model = gradients.forking_model(kind)
    rows = random_rows()
    if options["loss_type"] == ["ipo"]:  # Its gradients are a hundred times larger.
        options = options | {"learning_rate": 1e-4}

    def ours(model, folder, settings):
        config = Config(method="dpo")
        config.trainer |= settings
        args = trainer_args(config)
        args.trl.output_dir = str(folder)
        return TreeTrainer(model, args, tiny.tokenizer(), list(map(as_pair, rows)), SharingConfig(**sharing), Ranks())

    def stock(model, folder, settings):
        args = DPOConfig(folder, **settings)
        return Stock(model, None, args, train_dataset=Dataset.from_list(rows), processing_class=tiny.tokenizer())

    found, trainer = three_updates(ours, model, tmp_path / "ours", **options)
    wanted, _ = three_updates(stock, model, tmp_path / "stock", **options)
    for one, other in zip(found, wanted, strict=True):
        gradients.assert_same(one, other, tolerance=1e-4)
    assert abs(wanted[2][0] - wanted[0][0]) > 1e-3
    assert list(trainer.model.peft_config) == ["default"]
    assert trainer.spent["reference_tokens"] == trainer.spent["computed_tokens"] / 3


@pytest.fixture
def dpo(tuned, tmp_path):
    pairs = tiny.write(tmp_path / "pairs.jsonl", PAIRS)
    training = ["trainer.num_train_epochs=2", "trainer.per_device_train_batch_size=2", "trainer.save_steps=2"]
    data = [f"data.path={pairs}", "data.decontaminate=false"]
    return ["train", "method=dpo", f"model.adapter={tuned}", *data, *training, "eval=none", "trainer.use_cpu=true"]


KILLED = """
import os, sys
from tooltune.cli.main import main
from tooltune.training.trainer import TreeTrainer
real = TreeTrainer.training_step
def killed(self, *arguments, **options):
    if self.state.global_step == 5:
        os.kill(os.getpid(), 9)
    return real(self, *arguments, **options)
TreeTrainer.training_step = killed
main(sys.argv[1:])
"""


def test_a_killed_run_resumes_to_the_same_weights_and_exports(cli, dpo, tuned, monkeypatch):
    cli(*dpo, "output_dir=whole")
    forked.run(*dpo, "output_dir=broken", program=KILLED, code=-9)
    monkeypatch.delattr(Reference, "_compute")
    cli("train", "resume=broken")
    whole, resumed, start = map(tiny.weights, ["whole", "broken", tuned])
    assert whole.keys() == start.keys() and all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not all(torch.equal(whole[name], start[name]) for name in whole)
    history = tiny.metrics("whole")["history"]
    assert history[0]["loss"] == pytest.approx(np.log(2), abs=1e-4) and history[-1]["loss"] < history[0]["loss"]
    assert max(point["learning_rate"] for point in history) <= 5e-5
    cli("export", "whole", "-o", "out")
    assert "**Method:** DPO" in Path("out/README.md").read_text()


def test_two_ranks_give_the_adapter_of_one_process(cli, dpo, tuned, tmp_path):
    settings = [*dpo, "sharing.token_budget=100", "trainer.loss_type=[sigmoid,sft]"]
    cli(*settings, "trainer.per_device_train_batch_size=4", "output_dir=one")
    forked.run(*settings, "output_dir=ddp", cwd=tmp_path, ranks=2)
    with_fsdp(*settings, "output_dir=fsdp")
    assert_same_adapters("one", "ddp", tuned, 1e-2)
    assert_same_adapters("one", "fsdp", tuned, 1e-2)


def test_a_quantised_model_is_swept_and_scored_each_epoch(cli, quick, lessons, tmp_path):
    pairs = tiny.write(tmp_path / "pairs.jsonl", PAIRS)
    settings = [*quick, f"data.path={pairs}", f"eval.tasks={lessons}", "model.bits=4", "trainer.num_train_epochs=1"]
    cli("train", "-m", "method=dpo", *settings, "trainer.warmup_steps=0", "trainer.beta=0.1,0.5", "output_dir=sweep")
    for job in ("sweep/0", "sweep/1"):
        assert [each["name"] for each in tiny.metrics(job)["evals"]] == ["tasks-epoch-0", "tasks-epoch-1"]
    assert tiny.metrics("sweep/0")["history"][-1]["loss"] != tiny.metrics("sweep/1")["history"][-1]["loss"]


def test_pairs_get_the_checks_of_traces_and_every_drop_is_counted(cli, dpo, tmp_path):
    wrong_chosen = tiny.trace([tiny.WEATHER], tiny.user("Hm."), calls(("weather", {"town": "Oslo"})))
    only_thought = tiny.trace([tiny.WEATHER], tiny.user("Rome?"), ROME)
    rows = [*PAIRS, PAIRS[0], tiny.LESSONS[0], replace(wrong_chosen, rejected=ROME)]
    rows += [replace(only_thought, rejected=replace(ROME, thought="Let me see.")), replace(only_thought, rejected=ROME)]
    tiny.write(tmp_path / "pairs.jsonl", rows)
    cli(*dpo, "trainer.max_steps=1", "output_dir=run")
    report = json.loads(Path("run/data_report.json").read_text())
    assert report["kept"] == 5
    assert report["dropped"] == {"duplicate": 1, "not_a_pair": 1, "unknown_argument": 1, "same_sides": 2}


def test_each_of_trls_shapes_reads_as_the_same_pair_and_keeps_its_calls(tmp_path):
    row = PAIRS[3].to_json()
    prompt = row["prompt"]
    whole = {"id": "t", "tools": row["tools"], "chosen": prompt + row["chosen"], "rejected": prompt + row["rejected"]}
    shapes = [row, whole, whole | {"prompt": prompt[0]["content"]}, row | {"chosen": row["chosen"][0]["content"]}]
    shapes.append({key: value if key == "id" else json.dumps(value) for key, value in row.items()})
    found = [tooltune.read_traces([shape])[0] for shape in shapes]
    assert all(each == found[0] for each in found)
    (pair,) = found[0]
    assert pair["rejected"][0]["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Rome"}}
    assert pair["prompt"][1]["tool_calls"] and pair["prompt"][1]["weight"] == 0


def test_a_key_in_the_rejected_side_is_redacted_and_sft_says_that_it_uses_one_side(cli, quick, tmp_path):
    key = "sk-" + "a1B2c3D4" * 5
    pairs = tiny.write(tmp_path / "pairs.jsonl", [replace(PAIRS[0], rejected=Turn("assistant", f"Use {key}."))])
    assert key not in json.dumps(tooltune.read_traces(pairs)[0])
    cli("train", *quick, f"data.path={pairs}", "eval=none", "output_dir=run")
    assert json.loads(Path("run/data_report.json").read_text())["repaired"]["rejected_side_not_used"] == 1


@pytest.mark.parametrize(
    "setting, message",
    [
        ("trainer.loss_type=aot", "not implemented. Use one or more of: sigmoid"),
        ("trainer.betta=1", "not an option of DPOConfig. Did you mean beta"),
        ("trainer.sync_ref_model=true", "the reference is the starting model"),
        ("data.replay=0.5", "make no pairs"),
        ("data.path=synth:traces:5", "needs rows with chosen and rejected"),
    ],
)
def test_what_dpo_cannot_do_is_refused(cli, dpo, setting, message):
    assert message in cli(*dpo, setting, code=2).err
