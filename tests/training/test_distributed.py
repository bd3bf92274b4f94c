"""FSDP2 and DDP on two real ranks, against one process."""

from pathlib import Path

import pytest

from tests import forked, tiny
from tests.gradients import FORKING


def with_fsdp(*words, **env):
    program = (Path(__file__).parents[1] / "fsdp_on_cpus.py").read_text()
    return forked.run(*words, ranks=2, program=program, **env)


def assert_same_adapters(first, second, start=None, tolerance=1e-3):
    """Runs that went on from an adapter are compared by their change from it, which is small beside the weights."""
    one, two = tiny.weights(first), tiny.weights(second)
    assert one.keys() == two.keys()
    before = tiny.weights(start) if start else dict.fromkeys(one, 0)
    assert all((one[name] - two[name]).norm() <= tolerance * (one[name] - before[name]).norm() for name in one)


def predictions(run):
    return {file.parent.name: tiny.read(file) for file in Path(run).glob("eval/*/predictions.jsonl")}


@pytest.mark.parametrize(("tied", "only_rank_0_loads"), [(False, "false"), (True, "true")])
def test_fsdp2_gives_the_adapter_and_the_scores_of_one_process(cli, quick, tied, only_rank_0_loads):
    base = tiny.save_model(Path("base"), kind="granite", logits_scaling=2.0, tie_word_embeddings=tied)
    scoring = ["eval.categories=[multiple]", "eval.limit=3", "eval.max_new_tokens=6"]
    settings = ["train", *quick, f"model.name={base}", *scoring, "sharing.token_budget=150", "trainer.use_cpu=true"]
    cli(*settings, "trainer.per_device_train_batch_size=4", "output_dir=one")
    settings += ["trainer.per_device_train_batch_size=2", "output_dir=two"]
    done = with_fsdp(*settings, FSDP_CPU_RAM_EFFICIENT_LOADING=only_rank_0_loads)
    assert done.stdout.count("Holds 50% of the weights.") == 2
    assert_same_adapters("one", "two")
    assert predictions("one") == predictions("two") and len(predictions("two")) == 5


def test_multimodal_gemma_trains_under_ddp(cli, quick, tmp_path):
    """Gemma 4's last layer takes its keys and values from an earlier one."""
    base = tiny.save_multimodal(Path("base"), "gemma4")
    settings = ["train", *quick, f"model.name={base}", "eval=none", "trainer.use_cpu=true"]
    cli(*settings, "trainer.per_device_train_batch_size=4", "output_dir=one")
    forked.run(*settings, "trainer.per_device_train_batch_size=2", "output_dir=two", cwd=tmp_path, ranks=2)
    assert_same_adapters("one", "two")


# With a shared prefix on each rank, and a rank that has fewer branches than the other.
ONE_UPDATE = """
import sys, torch
from random import Random
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback
from tests import fsdp_on_cpus, gradients, tiny
from tooltune.config import Config
from tooltune.ranks import current
from tooltune.training.args import trainer_args
from tooltune.training.trainer import TreeTrainer

class Spy(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        found = [weight.grad for weight in model.parameters() if weight.requires_grad]
        whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in found]
        self.gradient = torch.cat([each.flatten() for each in whole])

if sys.argv[1] == "fsdp":
    fsdp_on_cpus.switch_on()
config = Config()
config.sharing.token_budget = 30
config.trainer |= {"use_cpu": True, "max_steps": 1, "max_grad_norm": 0, "save_strategy": "no"}
config.trainer["per_device_train_batch_size"] = 6
ranks = current()
for number, kind in enumerate(gradients.FORKING):
    model, rows = gradients.forking_model(kind), gradients.nested_tree(Random(0))
    wanted = gradients.row_by_row(model, rows)
    model.zero_grad()
    config.trainer["activation_checkpointing"] = bool(number % 2)
    dataset = gradients.as_traces(rows)
    trainer = TreeTrainer(model, trainer_args(config), tiny.tokenizer(), dataset, config.sharing, ranks)
    trainer.add_callback(spy := Spy())
    loss = sum(ranks.gather(trainer.train().training_loss)) / ranks.size
    gradients.assert_same((loss, spy.gradient), wanted)
    print(f"{kind} {trainer.facts()['attention']}", flush=True)
"""


@pytest.mark.parametrize("launch", ["ddp", "fsdp"])
def test_on_two_ranks_every_family_has_the_gradients_of_row_by_row(launch, tmp_path):
    out = forked.run(launch, program=ONE_UPDATE, cwd=tmp_path, ranks=2).stdout
    assert all(out.count(f"{kind} cpu_flash") == 2 for kind in FORKING)
    assert ("Holds 50%" in out) is (launch == "fsdp")


def test_fsdp2_trains_in_bf16_after_the_retention_check_has_run_the_model(cli, quick, tuned):
    settings = [*quick, f"model.adapter={tuned}", "model.dtype=bfloat16", "trainer.max_steps=2", "trainer.use_cpu=true"]
    scoring = ["eval.enabled=false", "eval.retention=true", "eval.max_new_tokens=2"]
    with_fsdp("train", *settings, *scoring, "output_dir=run")
    found = tiny.metrics("run")
    assert found["status"] == "finished" and found["retention"] and "scoring_failures" not in found
