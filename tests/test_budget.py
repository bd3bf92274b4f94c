"""What goes into an update, and how it is cut into passes."""

from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.gradients import as_traces, by_the_trainer, forks, with_lora
from tooltune.training import budget, memory
from tooltune.training.batches import Updates
from tooltune.training.forward import PassLoss
from tooltune.training.memory import Room
from tooltune.training.passes import PaddedPacker, TreePacker
from tooltune.training.tree import build

CPU = torch.device("cpu")


def updates_of(rows, size=32):
    return Updates(as_traces(rows), size, 0, budget.first_packer(True, CPU))


def computed(updates, packer):
    return sum(step["update"].computed_tokens for step in replace(updates, packer=packer))


def test_updates_are_seeded_grouped_and_balanced():
    dataset = [trace for first in (1, 2, 3) for trace in as_traces(forks([first] * 100, 8), str(first))]
    updates = Updates(dataset, 8, 0, TreePacker(150), ranks=2)
    order = updates.order()
    assert sorted(sum(order, [])) == list(range(24))
    assert order == replace(updates, packer=TreePacker(999), ranks=1).order()
    assert order not in (replace(updates, seed=1).order(), replace(updates, epoch=1).order())
    for update in (step["update"] for step in updates):
        assert [[len(one) for one in passes] for passes in update.by_rank] == [[2, 2], [2, 2]]
        trees = [build(one) for passes in update.by_rank for one in passes]
        assert update.computed_tokens == sum(len(tree.ids) for tree in trees) == 4 * 138


def test_with_memory_to_spare_a_long_tool_list_runs_once_an_update():
    updates = updates_of(forks([1] * 700, 32))
    chosen = budget.choose(updates, Room(10**6, 10**7), None, None)
    assert computed(updates, chosen.packer) == 700 + 32 * 19
    assert chosen.packer.budget == 2048 and not chosen.checkpointing


def test_data_that_shares_nothing_takes_small_passes():
    updates = updates_of([row for first in range(32) for row in forks([first] * 200, 1)])
    assert budget.choose(updates, Room(10**6, 10**7), None, None).packer.budget == 512


@pytest.mark.parametrize(("plain", "checkpointing"), [(600, True), (750, True), (1400, False)])
def test_checkpointing_comes_on_when_it_costs_less_than_the_sharing_that_it_saves(plain, checkpointing):
    chosen = budget.choose(updates_of(forks([1] * 700, 32)), Room(plain, 10**4), None, None)
    assert chosen.checkpointing is checkpointing
    assert checkpointing or chosen.packer.budget <= plain


def test_the_users_budget_and_checkpointing_are_kept():
    updates = updates_of(forks([1] * 700, 32))
    assert budget.choose(updates, Room(100, 10**4), 900, False) == (TreePacker(900), False)
    assert budget.choose(updates, Room(800, 10**4), 900, None) == (TreePacker(900), True)
    assert budget.choose(updates, Room(750, 10**4), None, False) == (TreePacker(750), False)


def test_the_keys_that_branches_copy_count_against_the_budget():
    rows = forks([1] * 700, 32)
    assert len(TreePacker(1400).split(rows, 1)[0]) == 1
    assert len(TreePacker(1400, ancestor_cost=0.02).split(rows, 1)[0]) == 2


def test_padded_passes_hold_sequences_of_about_one_length():
    rows = [row for size in (10, 12, 200, 14, 204, 400) for row in forks([1] * size, 1)]
    (passes,) = PaddedPacker(512, most_padding=32).split(rows, 1)
    assert [[len(row.ids) - 20 for row in one] for one in passes] == [[400], [204, 200], [14, 12, 10]]
    shares = PaddedPacker(512, 32).split(rows, 2)
    assert [sum(len(row.ids) for one in passes for row in one) for passes in shares] == [420 + 34 + 30, 224 + 220 + 32]


def test_the_trainer_checkpoints_only_when_memory_is_short(tmp_path, monkeypatch):
    for free, wanted in ((2**34, False), (2**16, True)):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        model = with_lora(tiny.random_model())
        by_the_trainer(model, as_traces(forks([1] * 50, 2)), tmp_path, checkpointing=None)
        assert model.is_gradient_checkpointing is wanted


def test_a_recurrent_layer_is_given_the_room_that_it_really_takes(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**30)
    model = with_lora(tiny.random_model("granitemoehybrid", **tiny.FAMILIES["granitemoehybrid"]))
    by_width = memory.estimate_room(PassLoss(model, CPU, "sdpa"), 256)
    assert memory.estimate_room(PassLoss(model, CPU), 256).plain < by_width.plain
