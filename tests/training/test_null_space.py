"""What keeps the decision to call as it was: the adapter's null space, and the margin loss."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import forked, tiny
from tests.training.test_default_run import native, plain  # noqa: F401
from tests.training.test_distributed import assert_same_adapters
from tests.training.test_resume import INTERRUPTED
from tests.training.test_retention import able  # noqa: F401
from tooltune import ranks
from tooltune.training.data.datum import Datum, Example, TopTokens
from tooltune.training.losses.margin import lost_margin
from tooltune.training.null_space import FILE, Decisions, NullSpace
from tooltune.training.prefix_tree.forward import Prediction
from tooltune.training.replay import left_to_calibration

CALL = 7


def test_a_step_for_one_prompt_moves_the_decision_on_a_general_one_far_less(model, tmp_path):
    general, own = np.array([11, 12, 13, 14, CALL]), np.array([21, 22, 13, 14, CALL])

    def moves(size):
        torch.manual_seed(0)
        tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(target_modules="all-linear"))
        space = NullSpace(tuned, Decisions([Datum(general, np.arange(5) == 4)], CALL), size)
        space.start(tmp_path, ranks.current(), torch.device("cpu"), is_untrained=True)

        def log_prob(ids):
            return tuned(input_ids=torch.tensor(ids[None, :-1])).logits[0, -1].log_softmax(-1)[CALL]

        before = [log_prob(each).item() for each in (own, general)]
        optimizer = torch.optim.Adam([weight for weight in tuned.parameters() if weight.requires_grad], 1e-3)
        for _ in range(3):
            (-log_prob(own)).backward()
            space.project_gradients()
            optimizer.step()
            space.on_optimizer_step(None, None, None)
            optimizer.zero_grad()
        return [abs(log_prob(each).item() - was) for each, was in zip((own, general), before, strict=True)]

    (_, free), (learnt, held) = moves(0), moves(4)
    assert held < free / 20 and held < learnt / 20


def test_a_default_run_stays_in_the_null_space_unless_it_is_turned_off(cli, native, able):  # noqa: F811
    settings = [*native, "trainer.num_train_epochs=3", "eval=none"]
    cli(*settings, "output_dir=run")
    directions = load_file(f"run/checkpoints/{FILE}")
    trained = {name.removesuffix(".lora_A.weight"): a for name, a in tiny.weights("run").items() if "lora_A" in name}
    assert trained.keys() == directions.keys()
    assert all(each.numel() and (trained[name] @ each).abs().max() < 1e-5 for name, each in directions.items())
    cli(*settings, "kl.null_space=0", "output_dir=free")
    cli(*settings, "model.adapter=free", "output_dir=later")
    assert not Path(f"free/checkpoints/{FILE}").exists() and not Path(f"later/checkpoints/{FILE}").exists()


@pytest.mark.parametrize(
    ("should_call", "before", "now", "loss"),
    [(True, 5, 4, 0.5), (True, 5, 7, 0), (False, -5, -4, 0.5), (False, 3, 1, 0), (False, -3, 2, 8), (True, 12, 8, 0)],
)
def test_only_a_lost_margin_costs_anything(should_call, before, now, loss):
    assert margin_loss(before, now, should_call=should_call) == pytest.approx(loss, abs=0.01)


@pytest.mark.parametrize(("before", "now", "loss"), [(1, -3, 0.5), (1, -4, 0), (-6, -5, 0.5)])
def test_a_decision_that_must_be_sure_needs_a_margin_that_it_never_had(before, now, loss):
    assert margin_loss(before, now, should_call=False, must_be_sure=True) == pytest.approx(loss, abs=0.01)


def test_calibration_takes_over_the_margin_but_for_decisions_that_must_be_sure():
    both = [Datum(np.array([1, CALL]), np.array([False, True]), must_be_sure=sure) for sure in (False, True)]
    [left] = left_to_calibration([Example(both)])
    losses = [margin_loss(-5, -4, should_call=False, is_calibrated=each.is_calibrated) for each in left.datums]
    assert losses == pytest.approx([0, 0.5], abs=0.01)


def margin_loss(before, now, **decision):
    def log_prob(log_odds):
        return torch.nn.functional.logsigmoid(torch.tensor([[float(log_odds)]]))

    top = TopTokens(np.array([[CALL]]), log_prob(before).numpy())
    datum = Datum(np.array([1, CALL]), np.array([False, True]), reference_top=top, **decision)
    return lost_margin(Prediction([datum], log_prob(now), torch.tensor([[CALL]])), [datum]).item()


CAN_CALL = """
from tooltune.store.records import Retention
from tooltune.training import retention
retention._ability_shown = lambda episodes: Retention(could_call_tools=True)
"""


def assert_a_resume_and_two_ranks_match_one_process(settings, traces_per_update):
    settings = [*settings, "trainer.use_cpu=true", "trainer.max_grad_norm=0"]
    alone = [*settings, f"trainer.per_device_train_batch_size={traces_per_update}"]
    forked.run(*alone, "output_dir=one", program=CAN_CALL + forked.COMMAND_LINE)
    forked.run("training_step", "2", "9", *alone, "output_dir=broken", program=CAN_CALL + INTERRUPTED, code=-9)
    forked.run("train", "resume=broken")
    torch.testing.assert_close(tiny.weights("broken"), tiny.weights("one"), rtol=0, atol=0)
    halves = [*settings, f"trainer.per_device_train_batch_size={traces_per_update // 2}"]
    sharded = (Path(__file__).parents[1] / "fsdp_on_cpus.py").read_text()
    for name, program in (("ddp", forked.COMMAND_LINE), ("fsdp", sharded)):
        forked.run(*halves, f"output_dir={name}", ranks=2, program=CAN_CALL + program)
        assert_same_adapters("one", name, tolerance=0.02)


def test_two_ranks_and_a_resume_keep_to_the_same_null_space(native, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    settings = [*native, "trainer.num_train_epochs=3", "eval=none"]
    assert_a_resume_and_two_ranks_match_one_process(settings, traces_per_update=8)
