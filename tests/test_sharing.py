"""Prefix sharing and padded batches must give the loss and the gradients of training row by row."""

from copy import deepcopy
from random import Random

import pytest
import torch

from tests import tiny
from tests.gradients import as_traces, assert_same, by_the_trainer, forks, random_tree, row_by_row, with_lora
from tooltune.config import SharingConfig, TargetConfig
from tooltune.data_prep.synth import sets
from tooltune.formats.frames import format_for
from tooltune.generation import cpu
from tooltune.generation.inference import for_inference
from tooltune.training import check, forward
from tooltune.training.attention.sdpa import blocks_of
from tooltune.training.examples import join_steps
from tooltune.training.forward import PassLoss
from tooltune.training.tokenising import tokenise
from tooltune.training.tree import build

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
        assert found[2].facts()["attention"] == "sdpa" and found[2].plan.loss.chunked
        assert model.is_gradient_checkpointing == checkpointing
        assert_same(found, wanted)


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


def test_bf16_on_a_cpu_is_close_to_fp32_and_scoring_leaves_its_weights(tmp_path):
    model, rows = with_lora(tiny.random_model().bfloat16()), random_tree(Random(0))
    wanted = row_by_row(deepcopy(model).float(), rows)
    before = deepcopy(model.state_dict())
    with for_inference(model):
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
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
    wanted = row_by_row(model, [join_steps([step]).sequences[0] for steps in traces for step in steps])
    found = by_the_trainer(model, list(map(join_steps, traces)), tmp_path)
    assert_same(found, wanted)
    assert found[2].throughput()["sharing_factor"] > 2


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("mamba", "layers|interface"),
        ("bloom", "interface|does not take"),
        ("lfm2", "it has conv layers"),
        ("qwen3_5_text", "it has linear_attention layers"),
        ("granitemoehybrid", "it has (mamba|linear_attention) layers"),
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
    (passes,) = found[2].updates.passes(list(range(len(rows)))).by_rank
    assert len(passes) < len(rows) / 2


def test_long_rope_shares_while_no_sequence_reaches_its_switch():
    model = tiny.random_model("phi3", **tiny.FAMILIES["phi3"] | {"original_max_position_embeddings": 64})
    (sample,) = forks([1] * 30, 1)
    assert check.choose_attention(model, SharingConfig(), sample, 64, CPU) == "sdpa"
    assert check.choose_attention(model, SharingConfig(), sample, 65, CPU) is None


def test_sinks_turn_sharing_off_even_where_rounding_would_hide_them(warned):
    model = tiny.random_model("gpt_oss", **tiny.FAMILIES["gpt_oss"]).bfloat16()
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-30)
    assert check.choose_attention(model, SharingConfig(), forks([1] * 30, 1)[0], 50, CPU) is None
    assert warned("s_aux")


def test_a_window_outside_the_attention_interface_turns_sharing_off():
    model = tiny.random_model("phimoe", sliding_window=30, num_local_experts=2)
    assert check.choose_attention(model, SharingConfig(), forks([1] * 30, 1)[0], 100, CPU) is None


def test_a_head_that_does_something_unknown_is_not_chunked():
    model, (sample,) = tiny.random_model(), forks([1], 1)
    assert check.head_can_be_chunked(model, sample)
    model.lm_head.register_forward_hook(lambda _head, _inputs, logits: logits * 2)
    assert not check.head_can_be_chunked(model, sample)


def test_the_flex_path_gives_the_same_loss():
    model, rows = tiny.random_model("mistral", sliding_window=6).eval(), random_tree(Random(1))
    flex, sdpa = PassLoss(model, CPU, "flex"), PassLoss(model, CPU, "sdpa")
    with torch.no_grad(), sdpa.active():
        assert torch.allclose(flex(rows), sdpa(rows), atol=1e-5)


def test_each_prefix_runs_once_and_attention_costs_what_the_tree_costs():
    tree = build([row for first in (1, 2, 3) for row in forks([first] * 200, 30)])
    assert len(tree.ids) == 3 * (200 + 30 * 19) and len(tree.labels) == 90 * 20
    assert sum(len(block.queries) * len(block.keys) for block in blocks_of(tree)) <= 1.25 * len(tree.ids) * 219
