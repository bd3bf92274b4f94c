"""Loss and gradients by our trainer, and by the plain model row by row, to compare."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback
from trl import SFTConfig

from tests import tiny
from tooltune.config import SharingConfig
from tooltune.ranks import Ranks
from tooltune.training.args import TrainerArgs
from tooltune.training.data.datum import Datum, Example
from tooltune.training.losses.sft import cross_entropy
from tooltune.training.trainer import TreeTrainer

# The families that the presets use. granite 4 is a hybrid's class with attention in every layer.
FORKING = {
    "llama": {},
    "granitemoehybrid": tiny.FAMILIES["granitemoehybrid"]
    | {"layer_types": ["attention", "attention"], "position_embedding_type": "rope"},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "qwen3_5_text": tiny.FAMILIES["qwen3_5_text"]
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3},
}


def random_tree(rng):
    """Sequences that fork from each other anywhere, repeat each other, or share nothing."""
    rows = [[]]
    for _ in range(rng.randint(2, 7)):
        parent = rng.choice(rows)
        kept = rng.choice([rng.randint(0, len(parent)), len(parent)])
        ids = parent[:kept] + rng.choices(range(4), k=rng.choice([0, 1, 3, 20]))
        rows.append(ids if len(ids) > 1 else [*ids, 5, 6])
    marks = [[False, *(rng.random() < 0.4 for _ in ids[2:]), True] for ids in rows[1:]]
    return [Datum(np.array(ids, np.int32), np.array(each)) for ids, each in zip(rows[1:], marks, strict=True)]


def nested_tree(rng):
    """Prefixes inside prefixes, long enough to run by themselves. Some have labels, and some span a scan's chunks."""
    starts = [[]]
    for lengths in ([70], [1, 40, 66], [2, 35], [1, 9, 24]):
        starts = [start + [n, *rng.choices(range(64), k=size)] for start in starts for n, size in enumerate(lengths)]
    rows = rng.sample(starts, 12)
    marks = [[False, *(rng.random() < 0.2 for _ in ids[2:]), True] for ids in rows]
    return [Datum(np.array(ids, np.int32), np.array(each)) for ids, each in zip(rows, marks, strict=True)]


def forks(prefix, count):
    """Sequences that go on from one prefix, each with 20 labels of its own."""
    rows = [np.array([*prefix, 10 + n, *range(19)], np.int32) for n in range(count)]
    return [Datum(ids, np.arange(len(ids)) >= len(prefix)) for ids in rows]


def as_traces(rows, group=""):
    return [Example([row], group, len(row.ids)) for row in rows]


def with_lora(model):
    names = {"mamba": ["in_proj"], "phimoe": ["q_proj"]}.get(model.config.model_type, "all-linear")
    return get_peft_model(model, LoraConfig(r=4, target_modules=names, init_lora_weights=False, task_type="CAUSAL_LM"))


def forking_model(kind):
    """One of `FORKING`, with LoRA."""
    model = tiny.random_model(kind, **FORKING[kind])
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A state that fades at once would hide a wrong handover.
            weight.data.fill_(-4)
    return with_lora(model)


def gradient(model):
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None])


def row_by_row(model, rows):
    model.zero_grad()
    count = sum(len(row.labels) for row in rows)
    total = 0
    for row in rows:
        ids = torch.from_numpy(row.ids).long()[None].to(model.device)
        labels = ids.masked_fill(~torch.from_numpy(row.labelled).to(model.device), -100)
        total += model(input_ids=ids, labels=labels, use_cache=False).loss * len(row.labels) / count
    total.backward()
    return total.item(), gradient(model)


def by_the_trainer(model, dataset, folder, checkpointing=False, loss=cross_entropy, **sharing):
    """The loss and the gradient of one update over all of the data set, and the trainer."""

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.gradient = gradient(model)

    class OneDevice(SFTConfig):
        n_gpu = int(model.device.type == "cuda")

    args = OneDevice(
        folder,
        use_cpu=model.device.type == "cpu",
        bf16=model.dtype == torch.bfloat16,
        max_steps=1,
        learning_rate=0,
        max_grad_norm=0,
        per_device_train_batch_size=len(dataset),
        save_strategy="no",
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = TreeTrainer(
        model, TrainerArgs(args, loss, checkpointing), tiny.tokenizer(), dataset, SharingConfig(**sharing), Ranks()
    )
    trainer.add_callback(spy := Spy())
    return trainer.train().training_loss, spy.gradient, trainer


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    assert (ours[1] - theirs[1]).norm() <= tolerance * theirs[1].norm()
