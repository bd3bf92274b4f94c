"""The KL term that holds a model near the one that it started from."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import forked, gradients, tiny
from tests.training.test_resume import INTERRUPTED
from tooltune.config import TargetConfig
from tooltune.formats.frames import format_for
from tooltune.training.data.datum import TopTokens, join_steps
from tooltune.training.data.tokenize import tokenise
from tooltune.training.losses import weighted_sum
from tooltune.training.losses.dpo import dpo
from tooltune.training.losses.kl import kl_divergence
from tooltune.training.losses.reference import Reference
from tooltune.training.losses.sft import cross_entropy


def log_probs(model, row):
    return model(torch.from_numpy(row.inputs).long()[None]).logits[0, torch.from_numpy(row.predicts)].log_softmax(-1)


def test_three_losses_in_one_update_equal_their_definitions(tmp_path):
    model, rows = gradients.forking_model("llama"), gradients.nested_tree(Random(0))
    plain, held, (chosen, rejected) = rows[:5], rows[5:10], rows[10:]
    with model.disable_adapter(), torch.no_grad():
        start = {row: log_probs(model, row) for row in rows}

    def of_labels(table, row):
        return table[np.arange(len(row.labels)), row.labels].sum()

    now = {row: log_probs(model, row) for row in rows}
    taught = [*plain, chosen]
    nll = -sum(of_labels(now[row], row) for row in taught) / sum(len(row.labels) for row in taught)
    kl = sum((start[row].exp() * (start[row] - now[row])).sum() for row in held) / sum(len(row.labels) for row in held)
    gains = [of_labels(now[row] - start[row], row) for row in (chosen, rejected)]
    wanted = nll + 2 * kl - 0.5 * torch.nn.functional.logsigmoid(0.1 * (gains[0] - gains[1]))
    wanted.backward()
    wanted = (wanted.item(), gradients.gradient(model))

    def only_kl(row):
        top = start[row].topk(63)  # The last token of the 64 is the rest.
        return replace(row, weights=np.zeros(len(row.labels)), reference_top=TopTokens(top.indices, top.values))

    chosen, rejected = (
        replace(row, reference_log_prob=of_labels(start[row], row).item()) for row in (chosen, rejected)
    )
    datums = [*plain, *map(only_kl, held), replace(chosen, rejected=rejected)]
    loss = weighted_sum((1, cross_entropy), (2, kl_divergence), (0.5, lambda *both: dpo(*both, "sigmoid", 0.1, 0)))
    found = gradients.by_the_trainer(model, gradients.as_traces(datums), tmp_path, loss=loss, token_budget=60)
    gradients.assert_same(found, wanted, 1e-3)


@pytest.fixture
def settings(quick):
    training = ["trainer.max_steps=6", "trainer.save_steps=2", "trainer.learning_rate=5e-3", "trainer.warmup_steps=0"]
    return ["train", *quick, *training, "trainer.logging_steps=1", "eval=none"]


def drift(run, model):
    """KL from the base model to the run's adapter, on the lessons."""
    tokenizer, base = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(model)
    steps = tokenise(tiny.LESSONS, format_for(tokenizer, TargetConfig()), tokenizer)
    rows = [join_steps(list(each.values())).datums[0] for each in steps]
    adapted = PeftModel.from_pretrained(deepcopy(base), f"{run}/adapter")
    with torch.no_grad():
        before, after = (torch.cat([log_probs(each, row) for row in rows]) for each in (base, adapted))
    return float((before.exp() * (before - after)).sum(1).mean())


def test_the_term_starts_at_zero_and_holds_the_model_near_its_start(cli, settings, model):
    cli(*settings, "output_dir=free")
    cli(*settings, "kl.data=all", "kl.weight=20", "kl.top_k=200", "output_dir=held")
    free, held = (tiny.metrics(run)["history"][0]["loss"] for run in ("free", "held"))
    assert held == pytest.approx(free, abs=1e-3)
    assert drift("held", model) < drift("free", model) / 3


def test_a_killed_run_reads_its_reference_back_and_ends_the_same(cli, settings, monkeypatch):
    cli(*settings, "kl.data=all", "output_dir=whole")
    forked.run("training_step", "3", "9", *settings, "kl.data=all", "output_dir=broken", program=INTERRUPTED, code=-9)
    saved = Path("broken/checkpoints/reference-top.npz")
    saved.rename("aside")
    assert "reference-top.npz is missing" in cli("train", "resume=broken", code=2).err
    Path("aside").rename(saved)
    monkeypatch.delattr(Reference, "_compute")
    cli("train", "resume=broken")
    torch.testing.assert_close(tiny.weights("broken"), tiny.weights("whole"), rtol=0, atol=0)
