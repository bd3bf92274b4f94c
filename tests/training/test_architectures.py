"""Today's model families, each as a tiny random model, through the whole command."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations import hub_kernels

from tests import tiny
from tooltune.inference import cuda, models
from tooltune.inference.pretrained import model_class
from tooltune.training import job

SHORT = ["trainer.max_steps=3", "trainer.learning_rate=5e-3", "trainer.per_device_train_batch_size=5"]


def train_and_score(cli, quick, lessons, base):
    """Gives the run's metrics, once the loss has fallen and plain PEFT has loaded the adapter."""
    cli("train", *quick, f"model.name={base}", *SHORT, "eval=none", "output_dir=run")
    cli("eval", "run", f"eval.path={lessons}", "eval.max_new_tokens=3")
    found = tiny.metrics("run")
    assert found["history"][-1]["loss"] < found["history"][0]["loss"]
    assert "failed" not in found["evals"][0]["categories"]["own"]["errors"]
    return found


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "granitemoehybrid", "phi3", "gpt_oss"])
def test_a_model_with_more_than_plain_attention_trains_and_is_scored(cli, quick, lessons, kind):
    base = tiny.save_model(Path("base"), kind=kind, **tiny.FAMILIES[kind])
    shares = train_and_score(cli, quick, lessons, base)["compute"]["attention"] != "padded"
    assert shares is (kind in ("qwen3_5_text", "lfm2"))


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "mistral3"])
def test_a_multimodal_model_shares_and_gets_lora_on_its_language_model_only(cli, quick, lessons, kind):
    base = tiny.save_multimodal(Path("base"), kind)
    assert train_and_score(cli, quick, lessons, base)["compute"]["attention"] != "padded"
    assert all(".language_model." in name for name in tiny.weights("run"))
    plain = PeftModel.from_pretrained(
        model_class(AutoConfig.from_pretrained(base)).from_pretrained(base), "run/adapter"
    )
    assert sum("lora_" in name for name, _ in plain.named_parameters()) == len(tiny.weights("run"))


def test_a_run_that_began_with_lora_on_a_tower_goes_on_with_it(cli, quick):
    base = tiny.save_multimodal(Path("base"), "gemma3")
    settings = [*quick, f"model.name={base}", *SHORT, "eval=none"]
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("tooltune.training.lora._all_but_the_language_model", lambda *_: None)
        cli("train", *settings, "trainer.save_total_limit=9", "output_dir=run")
    whole = load_file("run/checkpoints/checkpoint-3/adapter_model.safetensors")
    Path("run/checkpoints/checkpoint-3").rename("aside")
    cli("train", "resume=run")
    assert any("vision_tower" in name for name in whole)
    torch.testing.assert_close(load_file("run/checkpoints/checkpoint-3/adapter_model.safetensors"), whole)


def test_the_quantised_release_of_gpt_oss_trains(cli, quick, lessons):
    base = tiny.save_model(Path("base"), kind="gpt_oss", **tiny.FAMILIES["gpt_oss"])
    weights = load_file(base / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        # MXFP4: 32 values in 16 bytes, which share one exponent.
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base / "config.json").write_text(json.dumps(config))
    assert "already quantised" in cli("train", *quick, f"model.name={base}", "model.bits=4", code=2).err
    train_and_score(cli, quick, lessons, base)


def test_a_process_that_sees_several_gpus_trains_on_one(cli, quick, monkeypatch):
    build = job.trainer_args

    def with_two_gpus(*sections):
        args = build(*sections)
        args.trl._n_gpu = 2  # As transformers sets it there.
        return args

    monkeypatch.setattr(job, "trainer_args", with_two_gpus)
    cli("train", *quick, "eval=none", "output_dir=run")
    assert tiny.metrics("run")["status"] == "finished" and tiny.metrics("run")["traces_per_step"] == 4


def test_the_hub_kernels_of_a_run_are_recorded(cli, quick, monkeypatch):
    assert torch.cuda.is_available() or cuda.hub_kernels() == []
    loaded = [SimpleNamespace(repo_info=SimpleNamespace(repo_id="org/norm", revision="abc"))]
    monkeypatch.setattr("kernels.get_loaded_kernels", lambda: loaded)
    cli("train", *quick, "eval=none", "trainer.max_steps=1", "output_dir=run")
    assert tiny.metrics("run")["compute"]["hub_kernels"] == ["org/norm@abc"]


@pytest.mark.parametrize("instructions", [False, True])
def test_bf16_on_a_cpu_without_its_instructions_is_warned_of(cli, quick, monkeypatch, instructions):
    monkeypatch.setattr(models, "has_bf16_instructions", lambda: instructions)
    err = cli("train", *quick, "eval=none", "trainer.max_steps=1", "trainer.use_cpu=true", "model.dtype=bfloat16").err
    assert ("no bf16 instructions" in err) is not instructions


def test_on_a_gpu_no_kernel_is_fetched_unless_asked_and_a_failed_download_says_so(cli, quick, monkeypatch):
    asked = []

    def unreachable(_model, device, **_):
        asked.append(device)
        raise ValueError("The kernel's publisher could not be verified. Pass trust_remote_code=True.")

    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", unreachable)
    settings = ["train", *quick, "trainer.max_steps=1", "eval=none"]
    cli(*settings)
    assert not asked
    err = cli(*settings, "model.hub_kernels=true", code=2).err
    assert asked == ["cuda"] and "needs the Hub" in err and "model.trust_remote_code" not in err


def test_qlora_in_bf16_keeps_its_lora_weights_in_fp32(cli, quick):
    cli("train", *quick, "model.bits=4", "model.dtype=bfloat16", "trainer.max_steps=1", "eval=none", "output_dir=run")
    assert {weight.dtype for weight in tiny.weights("run").values()} == {torch.float32}
