"""The weight of the token at which a reply becomes a call or words."""

import numpy as np
import pytest

from tests import tiny
from tests.training.test_default_run import native, plain  # noqa: F401
from tests.training.test_retention import able  # noqa: F401
from tooltune.training.data import decisions
from tooltune.training.data.datum import Datum, Example
from tooltune.training.trainer import TreeTrainer

OPENING = [7, 8]


def conversation(*replies):
    ids = [token for reply in replies for token in (0, *reply)]
    return Example([Datum(np.array(ids), np.array(ids) > 0)])


def test_each_reply_has_one_weighted_token_where_it_parts_from_a_call_or_becomes_one():
    [example] = decisions.weighted([conversation([7, 8, 9], [5, 6], [7, 3, 4], [2])], OPENING, 8)
    assert example.datums[0].label_weights.tolist() == [1, 8, 1, 8, 1, 1, 8, 1, 8]


def test_calls_are_counted_among_all_replies():
    calls, words = conversation([7, 8, 9], [7, 8, 1]), conversation([7, 3], [5])
    assert [decisions.share_of_calls(each, OPENING) for each in ([calls], [calls, words], [words])] == [1, 0.5, 0]


@pytest.mark.parametrize(
    ("settings", "weight"),
    [("", 8), ("data.decision_weight=1", 1), ("data.replay=0", 1), ("data.replay=0 data.decision_weight=3", 3)],
)
def test_auto_weights_decisions_only_beside_replay(cli, native, able, monkeypatch, settings, weight):  # noqa: F811
    seen = set()
    step = TreeTrainer.training_step

    def watched(trainer, model, inputs, *rest):
        seen.update(weight for datum in inputs["update"].datums for weight in datum.label_weights.tolist())
        return step(trainer, model, inputs, *rest)

    monkeypatch.setattr(TreeTrainer, "training_step", watched)
    cli(*native, "trainer.max_steps=1", "eval=none", *settings.split(), "output_dir=run")
    assert seen - {0} == {1, weight} and tiny.metrics("run")["status"] == "finished"
