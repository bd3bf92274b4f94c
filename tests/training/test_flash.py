"""The CUDA path, as far as a CPU can prove it: a reference kernel stands in for flash attention."""

from collections import Counter
from random import Random

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode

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
from tooltune.inference.decoding import Row, decode
from tooltune.training.prefix_tree.attention import flash, sdpa
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.micro_batches import TreePacker

MODELS = {
    "qwen3": {},
    "granite": {"attention_multiplier": 0.05},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
}


def reference(query, key, value, query_offsets, key_offsets, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """What `varlen_attn` documents: in each sequence the last query is aligned with the last key."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
    assert (query_offsets.diff().max(), key_offsets.diff().max()) == (max_q, max_k)
    assert (query_offsets[-1], key_offsets[-1]) == (len(query), len(key)) and query_offsets.diff().min() > 0
    assert enable_gqa or query.shape[1] == key.shape[1]
    left, right = window_size
    assert right == 0
    queries = query.split(query_offsets.diff().tolist())
    keys, values = (each.split(key_offsets.diff().tolist()) for each in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        visible = causal_lower_right(len(q), len(k))._materialize()
        if left >= 0:
            visible = visible.triu(len(k) - len(q) - left)
        by_head = [each.transpose(0, 1) for each in (q, k, v)]
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def flash_on_a_cpu(monkeypatch):
    monkeypatch.setattr(flash, "varlen_attn", reference)
    monkeypatch.setattr(flash, "runs_on", lambda _: True)
    monkeypatch.setattr(flash, "DTYPES", (torch.float32, torch.bfloat16))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.name()] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("checkpointing", "grouped"), [(False, True), (True, False)])
@pytest.mark.parametrize("kind", MODELS)
def test_the_variable_length_layout_equals_row_by_row(
    kind, checkpointing, grouped, flash_on_a_cpu, monkeypatch, tmp_path
):
    monkeypatch.setattr(flash, "TAKES_GROUPED_HEADS", grouped)
    for seed in range(5):
        model = with_lora(tiny.random_model(kind, **MODELS[kind]))
        rows = (random_tree if seed else nested_tree)(Random(f"{kind}{seed}"))
        wanted = row_by_row(model, rows)
        found = by_the_trainer(model, as_traces(rows), tmp_path, checkpointing, token_budget=100)
        assert found[2].facts()["attention"] == "flash"
        assert_same(found, wanted)


def test_the_check_lets_a_right_kernel_through_in_bf16(flash_on_a_cpu, tmp_path):
    model, rows = with_lora(tiny.random_model().bfloat16()), random_tree(Random(0))
    wanted = row_by_row(model, rows)
    found = by_the_trainer(model, as_traces(rows), tmp_path)
    assert found[2].facts()["attention"] == "flash"
    assert_same(found, wanted, 0.05)


def wrong_gradient(query, key, value, *arguments, **options):
    return reference(query, key.detach() + 0 * key, value, *arguments, **options)


def one_key_too_many(*arguments, window_size, **options):
    return reference(*arguments, window_size=(window_size[0] + 1, 0), **options)


@pytest.mark.parametrize("kernel", [flash.varlen_attn, wrong_gradient, one_key_too_many], ids=lambda f: f.__name__)
def test_a_kernel_that_fails_or_is_wrong_gives_way_to_sdpa(kernel, flash_on_a_cpu, monkeypatch, tmp_path, warned):
    monkeypatch.setattr(flash, "varlen_attn", kernel)
    model, rows = with_lora(tiny.random_model("mistral", sliding_window=6)), random_tree(Random(0))
    wanted = row_by_row(model, rows)
    found = by_the_trainer(model, as_traces(rows), tmp_path)
    assert found[2].facts()["attention"] == "sdpa" and warned("The flash attention kernel is not used")
    assert_same(found, wanted)


def test_a_soft_cap_needs_sdpa(flash_on_a_cpu, tmp_path):
    model = with_lora(tiny.random_model("gemma2", attn_logit_softcapping=1.0))
    assert by_the_trainer(model, as_traces(forks([1], 2)), tmp_path)[2].facts()["attention"] == "sdpa"


def test_a_layer_that_flash_does_not_take_falls_back_alone(flash_on_a_cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(flash.FlashKernel, "takes", staticmethod(lambda layer, _: layer.window is not None))
    model, rows = with_lora(tiny.random_model("gemma3_text", **MODELS["gemma3_text"])), random_tree(Random(1))
    wanted = row_by_row(model, rows)
    found = by_the_trainer(model, as_traces(rows), tmp_path)
    assert found[2].facts()["attention"] == "flash"
    assert_same(found, wanted)


def test_the_real_operator_runs_once_a_layer_however_many_rows_there_are(monkeypatch):
    """On `meta`, where reading a value fails, so this also shows that a pass never waits for the device."""
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", None)
    model = with_lora(tiny.random_model("gemma3_text", **MODELS["gemma3_text"])).to("meta", torch.bfloat16)
    run = Forward(model, torch.device("meta"), "flash")
    counts = []
    for rows in (2, 40):
        model.zero_grad()
        with run.active(), Operators() as seen:
            for prediction in run.walk(TreePacker(999).split(forks([1] * 50, rows), ranks=1)[0]):
                prediction.log_probs.sum().backward()
        counts.append(seen.counts)
    assert counts[0] == counts[1]
    assert counts[0]["torch_attn::_varlen_attn"] == counts[0]["torch_attn::_varlen_attn_backward"] == 2
    assert all(weight.grad.shape == weight.shape for weight in model.parameters() if weight.requires_grad)


def decode_some(model):
    rows = [Row([1, 2, *range(3, 5 + number)], limit=2 + number) for number in range(4)]
    return list(decode(model, rows, stops=[], batch_size=4))


def test_decoding_does_not_wait_for_the_device_in_each_layer():
    waits = []
    for layers in (1, 4):
        model = tiny.random_model(num_hidden_layers=layers)
        with Operators() as seen:
            decode_some(model)
        waits.append(seen.counts["aten::nonzero"] + seen.counts["aten::_local_scalar_dense"])
    assert waits[0] == waits[1]


@pytest.mark.parametrize("sharing", [True, False])
def test_cudnn_plans_are_off_in_training_and_decoding_and_nowhere_else(sharing, tmp_path):
    model = with_lora(tiny.random_model())
    enabled = set()
    layer = model.get_decoder().layers[0]
    layer.register_forward_pre_hook(lambda *_: enabled.add(torch.backends.cuda.cudnn_sdp_enabled()))
    by_the_trainer(model, as_traces(forks([1], 2)), tmp_path, checkpointing=True, enabled=sharing)
    decode_some(model.eval())
    assert enabled == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("attention", "dtype", "used", "tolerance"),
    [
        ("auto", torch.bfloat16, "flash", 0.05),
        ("auto", torch.float32, "sdpa", 1e-3),
        ("flex", torch.float32, "flex", 1e-3),
    ],
)
def test_on_cuda_with_layers_of_real_size(attention, dtype, used, tolerance, tmp_path):
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "head_dim": 128}
    window = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 2, "num_hidden_layers": 4}
    with torch.device("cuda"):
        model = with_lora(tiny.random_model("qwen2", 151936, initializer_range=0.02, **shape, **window).to(dtype))
    rows = forks(Random(0).choices(range(999), k=600), 8)
    wanted = row_by_row(model, rows)
    found = by_the_trainer(model, as_traces(rows), tmp_path, attention=attention, token_budget=60)
    assert found[2].facts()["attention"] == used
    assert_same(found, wanted, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORKING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_cuda_every_family_forks(kind, dtype, tmp_path):
    model, rows = forking_model(kind).to("cuda"), nested_tree(Random(0))
    wanted = row_by_row(model, rows)
    # In bf16, plain rows of these tiny models are themselves up to 15% off.
    rounding = (row_by_row(model.to(dtype), rows)[1] - wanted[1]).norm() / wanted[1].norm()
    found = by_the_trainer(model, as_traces(rows), tmp_path, token_budget=100)
    assert found[2].facts()["attention"] != "padded"
    assert_same(found, wanted, 1e-3 + 2 * rounding.item())
