"""What goes into an update, and how it is cut into micro-batches."""

from dataclasses import replace
from random import Random

import pytest
import torch

from tests import tiny
from tests.gradients import as_traces, by_the_trainer, forks, nested_tree, with_lora
from tooltune.training.data.batching import Updates
from tooltune.training.prefix_tree import memory
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.memory import TokenCapacity
from tooltune.training.prefix_tree.micro_batches import PaddedPacker, TreePacker, flattened, in_lockstep
from tooltune.training.prefix_tree.plan import BUSY_TOKENS, group_size
from tooltune.training.prefix_tree.tree import distinct_tokens

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_updates_are_seeded_grouped_and_balanced():
    dataset = [trace for first in (1, 2, 3) for trace in as_traces(forks([first] * 100, 8), str(first))]
    updates = Updates(dataset, 8, 0, TreePacker(40), ranks=2)
    order = updates.order()
    assert sorted(sum(order, [])) == list(range(24))
    assert order == replace(updates, packer=TreePacker(999), ranks=1).order()
    assert order not in (replace(updates, seed=1).order(), replace(updates, epoch=1).order())
    for update in (step["update"] for step in updates):
        assert [[batch.tokens for batch in flattened(batches)] for batches in update.by_rank] == [[100, 38, 38]] * 2


@pytest.mark.parametrize("budget", [1, 30, 100, 720, 10**6])
def test_at_any_budget_each_token_runs_once_and_each_datum_is_in_one_group(budget):
    for rows in (forks([1] * 700, 32), nested_tree(Random(0))):
        batches = list(flattened(TreePacker(budget).split(rows, 1)[0]))
        assert sum(batch.tokens for batch in batches) == distinct_tokens(rows)
        assert sorted(id(datum) for batch in batches for datum in batch.datums) == sorted(map(id, rows))
        assert all(batch.tokens <= budget for batch in batches if len(batch.datums) > 1)


def test_a_prefix_that_saves_less_than_a_micro_batch_costs_is_repeated():
    (batches,) = TreePacker(30, overhead=32).split(forks([1] * 5, 3), 1)
    assert [(batch.tokens, batch.branches) for batch in batches] == [(24, ())] * 3


def test_under_fsdp_every_rank_makes_the_same_passes():
    def shape(batches):
        return [shape(batch.branches) for batch in batches]

    by_rank = TreePacker(30).split(nested_tree(Random(0)), ranks=3) + [[]]
    assert len({str(shape(batches)) for batches in by_rank}) > 2
    assert len({str(shape(batches)) for batches in in_lockstep(by_rank)}) == 1
    assert not any(batch.datums and batch.branches for each in in_lockstep(by_rank) for batch in flattened(each))


def test_a_group_is_small_on_a_cpu_and_as_large_as_fits_on_a_gpu():
    capacity = TokenCapacity(plain=50_000, checkpointed=500_000)
    assert group_size(capacity, 2000, CPU, shares=True) == (BUSY_TOKENS["cpu"], False)
    assert group_size(capacity, 2000, CUDA, shares=True) == (48_000, False)
    assert group_size(capacity, 2000, CUDA, shares=False) == (BUSY_TOKENS["cuda"], False)


@pytest.mark.parametrize(("plain", "checkpointing"), [(600, True), (800, False)])
def test_checkpointing_comes_on_only_when_one_path_does_not_fit(plain, checkpointing):
    budget, chosen = group_size(TokenCapacity(plain, 10**4), 700, CPU, shares=True)
    assert chosen is checkpointing and (checkpointing or 700 + budget <= plain)


def test_the_users_budget_and_checkpointing_are_kept():
    assert group_size(TokenCapacity(100, 10**4), 700, CPU, True, 900, False) == (900, False)
    assert group_size(TokenCapacity(800, 10**4), 700, CPU, True, 900, None) == (900, True)


def test_the_keys_that_branches_copy_count_against_the_budget():
    rows = forks([1] * 700, 32)
    assert len(list(flattened(TreePacker(1400).split(rows, 1)[0]))) == 1
    assert len(list(flattened(TreePacker(1400, ancestor_cost=0.02).split(rows, 1)[0]))) > 1


def test_padded_batches_hold_sequences_of_about_one_length():
    rows = [row for size in (10, 12, 200, 14, 204, 400) for row in forks([1] * size, 1)]
    (batches,) = PaddedPacker(512, overhead=32).split(rows, 1)
    assert [[len(row.ids) - 20 for row in batch.rows] for batch in batches] == [[400], [204, 200], [14, 12, 10]]
    loads = [
        sum(len(row.ids) for batch in share for row in batch.rows) for share in PaddedPacker(512, 32).split(rows, 2)
    ]
    assert loads == [420 + 34 + 30, 224 + 220 + 32]


def test_the_trainer_checkpoints_only_when_memory_is_short(tmp_path, monkeypatch):
    for free, wanted in ((2**34, False), (2**16, True)):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        model = with_lora(tiny.random_model())
        by_the_trainer(model, as_traces(forks([1] * 50, 2)), tmp_path, checkpointing=None)
        assert model.is_activation_checkpointing is wanted


def test_a_recurrent_layer_is_given_the_room_that_it_really_takes(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**30)
    model = with_lora(tiny.random_model("granitemoehybrid", **tiny.FAMILIES["granitemoehybrid"]))
    by_width = memory.estimate_capacity(Forward(with_lora(tiny.random_model()), CPU, "sdpa"), 256)
    assert memory.estimate_capacity(Forward(model, CPU), 256).plain < by_width.plain
