"""Prefix sharing must give the loss and the gradients of training row by row."""

from copy import deepcopy
from random import Random

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback
from trl import SFTConfig

from tests import tiny
from tooltune.config import SharingConfig, TargetConfig
from tooltune.data_prep.synth import sets
from tooltune.formats.frames import format_for
from tooltune.generation import cpu
from tooltune.generation.inference import for_inference
from tooltune.ranks import Ranks
from tooltune.training import forward, memory
from tooltune.training.attention import Layout
from tooltune.training.batches import Steps
from tooltune.training.examples import Encoded, Tokens, join_steps, tokenise
from tooltune.training.forward import TreeLoss
from tooltune.training.trainer import TreeTrainer
from tooltune.training.tree import build

ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 6},
}


def random_tree(rng):
    """Sequences that fork from each other anywhere, repeat each other, or share nothing."""
    rows = [[]]
    for _ in range(rng.randint(2, 7)):
        parent = rng.choice(rows)
        ids = parent[: rng.choice([rng.randint(0, len(parent)), len(parent)])] + rng.choices(
            range(4), k=rng.choice([0, 1, 3, 20])
        )
        rows.append(ids if len(ids) > 1 else [*ids, 5, 6])
    marks = [[False, *(rng.random() < 0.4 for _ in ids[2:]), True] for ids in rows[1:]]
    return [Tokens(np.array(ids, np.int32), np.array(each)) for ids, each in zip(rows[1:], marks, strict=True)]


def with_lora(model):
    names = {"mamba": ["in_proj"], "phimoe": ["q_proj"]}.get(model.config.model_type, "all-linear")
    return get_peft_model(model, LoraConfig(r=4, target_modules=names, init_lora_weights=False, task_type="CAUSAL_LM"))


def gradient(model):
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.requires_grad])


def row_by_row(model, rows):
    model.zero_grad()
    count, total = sum(int(row.labelled.sum()) for row in rows), 0
    for row in rows:
        ids = torch.from_numpy(row.ids).long()[None].to(model.device)
        labels = ids.masked_fill(~torch.from_numpy(row.labelled).to(model.device), -100)
        total += model(input_ids=ids, labels=labels, use_cache=False).loss * row.labelled.sum() / count
    total.backward()
    return total.item(), gradient(model)


def by_the_trainer(model, dataset, folder, checkpointing=False, **sharing):
    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.gradient = gradient(model)

    cuda = model.device.type == "cuda"
    args = SFTConfig(
        folder,
        use_cpu=not cuda,
        bf16=model.dtype == torch.bfloat16,
        max_steps=1,
        learning_rate=0,
        max_grad_norm=0,
        per_device_train_batch_size=len(dataset),
        save_strategy="no",
        activation_checkpointing=bool(checkpointing),
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = TreeTrainer(model, args, tiny.tokenizer(), dataset, SharingConfig(**sharing), Ranks(), checkpointing)
    trainer.add_callback(spy := Spy())
    return trainer.train().training_loss, spy.gradient, trainer


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    assert (ours[1] - theirs[1]).norm() <= tolerance * theirs[1].norm()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_random_trees_equal_row_by_row(kind, checkpointing, tmp_path, monkeypatch):
    monkeypatch.setitem(forward._CHUNK_VALUES, "cpu", 64 * 5)
    for seed in range(6):
        rng, model = Random(f"{kind}{seed}"), with_lora(tiny.random_model(kind, **ARCHITECTURES[kind]))
        rows = random_tree(rng)
        wanted = row_by_row(model, rows)
        found = by_the_trainer(
            model, [Encoded([row]) for row in rows], tmp_path, checkpointing, token_budget=rng.choice([30, 999])
        )
        assert found[2].tree_loss.share and found[2].tree_loss.chunked
        assert model.is_gradient_checkpointing == checkpointing
        assert_same(found, wanted)


@pytest.mark.parametrize("onednn", [False, True])
def test_either_library_gives_the_same_products(onednn, tmp_path, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu, "prefers_onednn", lambda _: onednn)
    model, rows = with_lora(tiny.random_model("qwen2")), random_tree(Random(0))
    wanted = row_by_row(model, rows)
    assert_same(by_the_trainer(model, [Encoded([row]) for row in rows], tmp_path), wanted)
    ids = torch.arange(9)[None]
    logits = model(ids).logits
    with for_inference(model), torch.no_grad():
        torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(model(ids).logits, logits)


def test_bf16_on_a_cpu_is_close_to_fp32_and_scoring_leaves_its_weights(tmp_path):
    model, rows = with_lora(tiny.random_model().bfloat16()), random_tree(Random(0))
    wanted = row_by_row(deepcopy(model).float(), rows)
    before = deepcopy(model.state_dict())
    with for_inference(model):
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same(by_the_trainer(model, [Encoded([row]) for row in rows], tmp_path), wanted, 0.05)


@pytest.mark.parametrize(
    ("template", "target"), [(tiny.CHATML, "json"), (None, "hybrid"), ("qwen3", "native")], ids=range(3)
)
def test_a_joined_trace_equals_its_rows(template, target, tmp_path):
    tokenizer = tiny.tokenizer(template)
    model = with_lora(tiny.random_model(vocabulary=len(tokenizer)))
    traces = [
        list(steps.values())
        for steps in tokenise(
            list(sets.traces("calculator", 2, 0)), format_for(tokenizer, TargetConfig(target)), tokenizer
        )
    ]
    wanted = row_by_row(model, [join_steps([step]).sequences[0] for steps in traces for step in steps])
    found = by_the_trainer(model, list(map(join_steps, traces)), tmp_path)
    assert_same(found, wanted)
    assert found[2].throughput()["sharing_factor"] > 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {"n_head": 4, "n_layer": 2}),
        ("phimoe", {"sliding_window": 8, "num_local_experts": 2}),
    ],
)
def test_a_model_that_cannot_share_falls_back_and_says_so(kind, options, tmp_path, caplog, monkeypatch):
    import logging

    monkeypatch.setattr(logging.getLogger("tooltune"), "propagate", True)
    model, rows = with_lora(tiny.random_model(kind, **options)).eval(), random_tree(Random(3))
    assert TreeLoss(model).check(rows[0], 100)
    if kind != "phimoe":  # Its router is random in training.
        wanted = row_by_row(model, rows)
        assert_same(by_the_trainer(model, [Encoded([row]) for row in rows], tmp_path), wanted)
        assert "trains on plain sequences" in caplog.text


def test_a_scaled_head_is_not_chunked():
    loss = TreeLoss(tiny.random_model("granite", logits_scaling=4.0))
    assert loss.check(random_tree(Random(0))[0], 100) is None and not loss.chunked


def test_the_flex_path_gives_the_same_loss():
    model, tree = tiny.random_model("mistral", sliding_window=6).eval(), build(random_tree(Random(1)))
    with torch.no_grad(), TreeLoss(model).active():
        assert torch.allclose(TreeLoss(model, flex=True)(tree), TreeLoss(model)(tree), atol=1e-5)


def forks(prefix, count, group=""):
    rows = [np.array([*prefix, 10 + n, *range(19)], np.int32) for n in range(count)]
    return [Encoded([Tokens(ids, np.arange(len(ids)) >= len(prefix))], group, len(ids)) for ids in rows]


def test_each_prefix_runs_once_and_attention_costs_what_the_tree_costs():
    tree = build([trace.sequences[0] for first in (1, 2, 3) for trace in forks([first] * 200, 30)])
    assert len(tree.ids) == 3 * (200 + 30 * 19) and len(tree.labels) == 90 * 20
    layout = Layout(tree, torch.device("cpu"))
    assert np.dot(layout.query_sizes, layout.key_sizes) <= 1.25 * len(tree.ids) * 219


def test_steps_are_seeded_grouped_and_balanced():
    dataset = [trace for first in (1, 2, 3) for trace in forks([first] * 100, 8, str(first))]
    steps = Steps(dataset, 8, seed=0, budget=150, ranks=2)
    order = steps.order()
    assert sorted(order) == list(range(24)) and order == Steps(dataset, 8, seed=0, budget=999).order()
    assert (
        order != Steps(dataset, 8, seed=1, budget=150).order() and order != Steps(dataset, 8, 0, 150, epoch=1).order()
    )
    for work in (step["work"] for step in steps):
        assert [[len(one) for one in mine] for mine in work.passes] == [[2, 2], [2, 2]]
        assert work.computed_tokens == sum(len(build(one).ids) for mine in work.passes for one in mine) == 4 * 138


def test_checkpointing_comes_on_only_when_memory_is_short(tmp_path, monkeypatch):
    for free, wanted in ((2**34, False), (2**16, True)):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        trainer = by_the_trainer(with_lora(tiny.random_model()), forks([1] * 50, 2), tmp_path, checkpointing=None)[2]
        assert bool(trainer.args.activation_checkpointing) is wanted


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["sdpa", "flex"])
def test_on_cuda_with_a_model_of_real_size(attention, tmp_path):
    shape = {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "head_dim": 128,
    }
    with torch.device("cuda"):
        model = with_lora(tiny.random_model("qwen2", 151936, initializer_range=0.02, tie_word_embeddings=True, **shape))
    dataset = forks(Random(0).choices(range(999), k=600), 8)
    wanted = row_by_row(model, [trace.sequences[0] for trace in dataset])
    found = by_the_trainer(model, dataset, tmp_path, attention=attention)
    assert found[2].tree_loss.share
    assert_same(found, wanted, 1e-3)
