"""Prefix sharing and padded batches must give the loss and the gradients of training row by row."""

from copy import deepcopy
from dataclasses import replace
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests import tiny
from tests.gradients import (
    FORKING,
    as_traces,
    assert_same,
    by_the_trainer,
    forking_model,
    forks,
    nested_tree,
    random_tree,
    row_by_row,
    with_lora,
)
from tooltune.config import SharingConfig, TargetConfig
from tooltune.data_prep.synth import sets
from tooltune.formats.frames import format_for
from tooltune.inference import cpu
from tooltune.inference.model_setup import for_inference
from tooltune.training.data.datum import join_steps
from tooltune.training.data.tokenize import tokenise
from tooltune.training.fused_lora import fused_lora, plain_lora_layers
from tooltune.training.fused_norm import fused_norms, plain_norms
from tooltune.training.prefix_tree import forward, self_check
from tooltune.training.prefix_tree.attention import cpu_bf16, cpu_flash
from tooltune.training.prefix_tree.attention.interface import KERNELS
from tooltune.training.prefix_tree.attention.layer import Layer
from tooltune.training.prefix_tree.attention.sdpa import blocks_of
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.micro_batches import TreePacker, flattened
from tooltune.training.prefix_tree.tree import build

CPU = torch.device("cpu")
SHARING = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 6},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", SHARING)
def test_random_trees_equal_row_by_row_with_a_chunked_head(kind, checkpointing, tmp_path, monkeypatch):
    monkeypatch.setitem(forward._CHUNK_VALUES, "cpu", 64 * 5)
    for seed in range(4):
        rng = Random(f"{kind}{seed}")
        model = with_lora(tiny.random_model(kind, **SHARING[kind]))
        rows = random_tree(rng)
        wanted = row_by_row(model, rows)
        found = by_the_trainer(model, as_traces(rows), tmp_path, checkpointing, token_budget=rng.choice([30, 999]))
        assert found[2].facts()["attention"] != "padded" and found[2].plan.forward.chunked
        assert model.is_activation_checkpointing == checkpointing
        assert_same(found, wanted)


@pytest.mark.parametrize(("attention", "checkpointing"), [("auto", False), ("auto", True), ("sdpa", False)])
@pytest.mark.parametrize("kind", FORKING)
def test_prefixes_inside_prefixes_equal_row_by_row(kind, attention, checkpointing, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_flash, "_CAUSAL_KEYS", 32)
    for budget, levels in ((30, 3), (150, 2), (9999, 1)):
        model, rows = forking_model(kind), nested_tree(Random(budget))
        wanted = row_by_row(model, rows)
        found = by_the_trainer(
            model, as_traces(rows), tmp_path, checkpointing, token_budget=budget, attention=attention
        )
        assert found[2].facts()["attention"] == {"auto": "cpu_flash"}.get(attention, attention)
        (batches,) = found[2].updates.update(as_traces(rows)).by_rank
        assert len({batch.past for batch in flattened(batches)}) >= levels
        assert_same(found, wanted)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_hybrids_fork_anywhere_even_inside_a_convolutions_window(kind, tmp_path):
    for seed in range(6):
        model, rows = forking_model(kind), random_tree(Random(seed))
        wanted = row_by_row(model, rows)
        assert_same(by_the_trainer(model, as_traces(rows), tmp_path, token_budget=(30, 999)[seed % 2]), wanted)


def test_a_label_counts_as_often_as_its_weight_says(tmp_path):
    model, (once, twice, never) = forking_model("llama"), forks([1] * 9, 3)
    wanted = row_by_row(model, [once, twice, twice])
    rows = [once, replace(twice, weights=np.full(20, 2.0)), replace(never, weights=np.zeros(20))]
    assert_same(by_the_trainer(model, as_traces(rows), tmp_path), wanted)


def most_bytes_saved_for_backward(model, rows, folder):
    held = [0, 0]

    class Saved:
        def __init__(self, tensor):
            self.tensor, self.size = tensor.detach(), tensor.nbytes
            held[0] += self.size
            held[1] = max(held)

        def __del__(self):
            held[0] -= self.size

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        by_the_trainer(model, as_traces(rows), folder, token_budget=64)
    return held[1]


@pytest.mark.parametrize("kind", FORKING)
def test_memory_does_not_grow_with_the_batch(kind, tmp_path):
    few, many = (most_bytes_saved_for_backward(forking_model(kind), forks([1] * 300, n), tmp_path) for n in (6, 48))
    assert many == few


def test_fused_lora_is_off_when_the_adapter_is():
    model, ids = forking_model("llama"), torch.arange(9)[None]
    with model.disable_adapter():
        base = model(ids).logits
    with fused_lora(plain_lora_layers(model)):
        assert not torch.allclose(model(ids).logits, base)
        with model.disable_adapter():
            assert torch.equal(model(ids).logits, base)


@pytest.mark.parametrize(("kind", "fused"), [("llama", 5), ("qwen3", 9), ("gemma3_text", 0)])
def test_fused_norms_change_no_gradient_and_leave_other_formulas_alone(kind, fused):
    model, rows = with_lora(tiny.random_model(kind)), forks([1, 2, 3], 2)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 2)
    wanted, norms = row_by_row(model, rows), plain_norms(model)
    assert len(norms) == fused
    with fused_norms(norms):
        assert_same(row_by_row(model, rows), wanted)


def test_a_cpu_kernel_that_is_wrong_gives_way_to_sdpa(monkeypatch, tmp_path, warned):
    backward = cpu_flash._InParts.backward
    halved = staticmethod(lambda *given: tuple(each if each is None else each / 2 for each in backward(*given)))
    monkeypatch.setattr(cpu_flash._InParts, "backward", halved)
    model, rows = forking_model("llama"), random_tree(Random(0))
    wanted = row_by_row(model, rows)
    assert_same(by_the_trainer(model, as_traces(rows), tmp_path), wanted)
    assert warned("The cpu_flash attention kernel is not used")


@pytest.mark.parametrize("onednn", [False, True])
def test_either_library_gives_the_same_products(onednn, tmp_path, monkeypatch):
    if onednn and not cpu.onednn_works(torch.float32):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu, "prefers_onednn", lambda _: onednn)
    model, rows = with_lora(tiny.random_model("qwen2")), random_tree(Random(0))
    wanted = row_by_row(model, rows)
    assert_same(by_the_trainer(model, as_traces(rows), tmp_path), wanted)
    ids = torch.arange(9)[None]
    logits = model(ids).logits
    with for_inference(model), torch.no_grad():
        torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(model(ids).logits, logits)


@pytest.mark.parametrize("operator", ["_linear_pointwise", "_reorder_linear_weight"])
def test_onednn_is_left_out_if_torch_changes_a_private_operator(operator, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    assert cpu.prefers_onednn.__wrapped__(torch.float32)
    monkeypatch.setattr(torch.ops.mkldnn, operator, None)
    assert not cpu.prefers_onednn.__wrapped__(torch.float32)


@pytest.mark.parametrize("key_heads, sharpness", [(2, 1), (4, 1), (1, 6)])
def test_attention_from_bf16_products_is_close_to_sdpa(monkeypatch, key_heads, sharpness):
    monkeypatch.setattr(cpu, "prefers_onednn", lambda _: True)
    monkeypatch.setattr(cpu_flash, "_LARGE_PART", 200)
    monkeypatch.setattr(cpu_bf16, "_SCORES_IN_A_BLOCK", 1000)
    tree = build(forks([1] * 60, 4), past=20)
    torch.manual_seed(0)
    shapes = [(4, len(tree.ids)), *2 * [(key_heads, tree.past), (key_heads, len(tree.ids))]]
    states = [torch.randn(1, *shape, 24).bfloat16() for shape in shapes]
    grad = torch.randn(1, len(tree.ids), 4, 24)

    def results(kernel, dtype):
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in states]
        layer = Layer(4, key_heads, 24, 24, dtype, sharpness * 24**-0.5)
        output = kernel(tree, CPU)(inputs[0], inputs[1:3], inputs[3:], layer)
        return [output.detach(), *torch.autograd.grad(output, inputs, grad.to(dtype))]

    with patch.object(cpu_bf16, "backward", wraps=cpu_bf16.backward) as backward:
        found = results(cpu_flash.CpuFlashKernel, torch.bfloat16)
    assert {call.args[6] for call in backward.call_args_list} == {True, False}
    for one, wanted in zip(found, results(KERNELS["sdpa"], torch.float32), strict=True):
        assert (one - wanted).norm() < 0.03 * wanted.norm()


def test_bf16_on_a_cpu_is_close_to_fp32_and_scoring_leaves_its_weights(tmp_path):
    model, rows = with_lora(tiny.random_model().bfloat16()), random_tree(Random(0))
    wanted = row_by_row(deepcopy(model).float(), rows)
    before = deepcopy(model.state_dict())
    with for_inference(model):
        assert {weight.dtype for name, weight in model.named_parameters() if "lora_" not in name} == {torch.bfloat16}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same(by_the_trainer(model, as_traces(rows), tmp_path), wanted, 0.05)


@pytest.mark.parametrize(
    ("template", "target"), [(tiny.CHATML, "json"), (None, "hybrid"), ("qwen3", "native")], ids=range(3)
)
def test_a_joined_trace_equals_its_rows(template, target, tmp_path):
    tokenizer = tiny.tokenizer(template)
    model = with_lora(tiny.random_model(vocabulary=len(tokenizer)))
    fmt = format_for(tokenizer, TargetConfig(target))
    traces = [list(steps.values()) for steps in tokenise(list(sets.traces("calculator", 2, 0)), fmt, tokenizer)]
    wanted = row_by_row(model, [join_steps([step]).datums[0] for steps in traces for step in steps])
    found = by_the_trainer(model, list(map(join_steps, traces)), tmp_path)
    assert_same(found, wanted)
    assert found[2].throughput()["sharing_factor"] > 2


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("mamba", "layers|interface"),
        ("bloom", "interface|does not take"),
        ("granitemoehybrid", "(mamba|linear_attention) layers"),
        ("phi3", "longer than 16 tokens"),
        ("gpt_oss", "its attention takes s_aux"),
    ],
)
def test_a_model_that_cannot_share_says_why_and_trains_in_padded_batches(kind, reason, tmp_path, warned):
    model = with_lora(tiny.random_model(kind, **tiny.FAMILIES[kind]))
    # Phi turns to other positions past 16 tokens, so these must not be padded past that.
    rows = [*random_tree(Random(3)), *(row for size in (3, 5, 9) for row in forks([1] * size, 2))]
    rows = [row for row in rows if len(row.ids) != 17]
    wanted = row_by_row(model, rows)
    found = by_the_trainer(model, as_traces(rows), tmp_path)
    assert_same(found, wanted)
    assert warned(f"({reason}).* It trains in padded batches")
    (batches,) = found[2].updates.update(as_traces(rows)).by_rank
    assert len(batches) < len(rows) / 2


def test_long_rope_shares_while_no_sequence_reaches_its_switch():
    model = tiny.random_model("phi3", **tiny.FAMILIES["phi3"] | {"original_max_position_embeddings": 64})
    (sample,) = forks([1] * 30, 1)
    assert self_check.choose_attention(model, SharingConfig(), sample, 64, CPU) == "cpu_flash"
    assert self_check.choose_attention(model, SharingConfig(), sample, 65, CPU) is None


def test_sinks_turn_sharing_off_even_where_rounding_would_hide_them(warned):
    model = tiny.random_model("gpt_oss", **tiny.FAMILIES["gpt_oss"]).bfloat16()
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-30)
    assert self_check.choose_attention(model, SharingConfig(), forks([1] * 30, 1)[0], 50, CPU) is None
    assert warned("s_aux")


def test_a_window_outside_the_attention_interface_turns_sharing_off():
    model = tiny.random_model("phimoe", sliding_window=30, num_local_experts=2)
    assert self_check.choose_attention(model, SharingConfig(), forks([1] * 30, 1)[0], 100, CPU) is None


def test_a_head_that_does_something_unknown_is_not_chunked():
    model, (sample,) = tiny.random_model(), forks([1], 1)
    assert self_check.head_can_be_chunked(model, sample)
    model.lm_head.register_forward_hook(lambda _head, _inputs, logits: logits * 2)
    assert not self_check.head_can_be_chunked(model, sample)


def test_the_flex_path_gives_the_same_loss():
    model, rows = tiny.random_model("mistral", sliding_window=6).eval(), nested_tree(Random(1))[:4]
    (batches,) = TreePacker(60).split(rows, ranks=1)

    def log_probs(attention):
        run = Forward(model, CPU, attention)
        with torch.no_grad(), run.active():
            return torch.cat([prediction.log_probs for prediction in run.walk(batches)])

    assert torch.allclose(log_probs("flex"), log_probs("sdpa"), atol=1e-5)


def test_each_prefix_runs_once_and_attention_costs_what_the_tree_costs():
    tree = build([row for first in (1, 2, 3) for row in forks([first] * 200, 30)])
    assert len(tree.ids) == 3 * (200 + 30 * 19) and len(tree.sources) == 90 * 20
    assert sum(len(block.queries) * len(block.keys) for block in blocks_of(tree)) <= 1.25 * len(tree.ids) * 219
