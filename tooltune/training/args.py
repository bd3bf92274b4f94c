"""Checks `trainer.*` and `lora.*` against TRL and PEFT, and builds their config objects."""

import dataclasses
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from transformers import TrainingArguments
from trl import DPOConfig, SFTConfig

from tooltune.config import AUTO, Config, ModelConfig
from tooltune.errors import UsageError, did_you_mean, first_line, require_extra
from tooltune.inference.cuda import shards_weights
from tooltune.inference.models import pick_device, pick_dtype
from tooltune.training.losses import Loss, weighted_sum
from tooltune.training.losses.dpo import PAIR_LOSSES, dpo
from tooltune.training.losses.kl import kl_divergence
from tooltune.training.losses.margin import lost_margin
from tooltune.training.losses.sft import cross_entropy

# What `auto` stands for until the data is read. The run then sizes itself.
_BEFORE_SIZING: dict[str, Any] = {"num_train_epochs": 1, "per_device_train_batch_size": 8}
_REFUSED = {
    "tooltune builds its own batches and labels; see the sharing.* keys": (
        "packing packing_strategy eval_packing padding_free assistant_only_loss completion_only_loss truncation_mode "
        "dataset_kwargs dataset_text_field dataset_num_proc shuffle_dataset pad_to_multiple_of remove_unused_columns "
        "train_sampling_strategy auto_find_batch_size dataloader_drop_last ignore_data_skip use_cache"
    ),
    "tooltune computes the loss itself": (
        "label_smoothing_factor average_tokens_across_devices router_aux_loss_coef use_liger_kernel"
    ),
    "the format sets the template and the end token; see target": "chat_template_path eos_token pad_token",
    "tooltune scores each epoch and keeps the best; see the eval.* keys": (
        "eval_strategy eval_steps eval_on_start load_best_model_at_end metric_for_best_model greater_is_better"
    ),
    "use the top-level key output_dir, seed, resume or tracker": (
        "output_dir seed data_seed resume_from_checkpoint report_to"
    ),
    "use trainer.activation_checkpointing": "gradient_checkpointing",
    "use the model.* keys": "model_init_kwargs trust_remote_code",
    "use `tooltune publish`": "push_to_hub hub_token",
    "checkpoints must be whole to resume from": "save_only_model save_on_each_node enable_jit_checkpoint",
    "tooltune runs on one device, DDP or FSDP2": "deepspeed parallelism_config torch_compile",
}
_REFUSED_BY_METHOD = {
    "sft": {"the loss is the mean cross entropy of a step's labelled tokens": "loss_type"},
    "dpo": {
        "the reference is the starting model, and is always computed once": (
            "precompute_ref_batch_size sync_ref_model ref_model_mixup_alpha ref_model_sync_steps"
        ),
        "tooltune does not implement it": (
            "ld_alpha f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau"
        ),
    },
}


class _OneDevice(TrainingArguments):
    """A process that sees several GPUs would otherwise be given DataParallel, which TRL refuses."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _OneDeviceConfig(SFTConfig, _OneDevice):
    pass


def _field_names(kind: type[SFTConfig | DPOConfig]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


# One trainer runs every loss, and it takes an `SFTConfig`. These keys go to the loss instead.
_ONLY_FOR_DPO = _field_names(DPOConfig) - _field_names(SFTConfig) | {"loss_type"}


@dataclasses.dataclass(frozen=True)
class TrainerArgs:
    """The checked `trainer.*` keys. `checkpointing` is the user's choice, or None to have it chosen."""

    trl: SFTConfig
    loss: Loss
    checkpointing: bool | None = None
    dropout: bool = True


def _check_names(section: str, given: Mapping[str, Any], kind: type[SFTConfig | DPOConfig | LoraConfig]) -> None:
    defaults = {field.name: field.default for field in dataclasses.fields(kind) if field.init}
    for key, value in given.items():
        if key not in defaults:
            raise UsageError(f"{section}.{key} is not an option of {kind.__name__}.{did_you_mean(key, defaults)}")
        takes = type(defaults[key])
        no_limit = key == "max_length" and value is None
        if takes in (int, float) and not isinstance(value, int | float) and not no_limit:
            raise UsageError(f"{section}.{key}={value} is not a number. Give one.")
        if takes is bool and key != "init_lora_weights" and not isinstance(value, bool):
            raise UsageError(f"{section}.{key}={value} is not true or false. Give one of those.")


def _check_trainer(trainer: Mapping[str, Any], method: str) -> None:
    for why, names in (_REFUSED | _REFUSED_BY_METHOD[method]).items():
        for name in trainer.keys() & names.split():
            raise UsageError(f"trainer.{name} cannot be set: {why}.")
    _check_names("trainer", trainer, DPOConfig if method == "dpo" else SFTConfig)
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "max_length", "save_total_limit"):
        if trainer[name] is not None and not (type(trainer[name]) is int and trainer[name] > 0):
            raise UsageError(f"trainer.{name}={trainer[name]} must be a whole number above 0.")
    if (trainer["num_train_epochs"] <= 0 and trainer.get("max_steps", -1) <= 0) or trainer.get("max_steps") == 0:
        raise UsageError("There would be no step to train. Raise trainer.num_train_epochs or trainer.max_steps.")
    if trainer["learning_rate"] < 0:
        raise UsageError("trainer.learning_rate is negative. Give 0 or more.")
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if isinstance(trainer.get(name), Mapping) and trainer[name].get("use_reentrant"):
            raise UsageError(f"trainer.{name} cannot set use_reentrant: a shared prefix would get no gradient.")


def device_for(trainer: Mapping[str, Any]) -> torch.device:
    return pick_device(bool(trainer.get("use_cpu")))


def _preference_terms(args: DPOConfig) -> list[tuple[float, Loss]]:
    settings = {"beta": args.beta, "label_smoothing": args.label_smoothing}
    known: dict[str, Loss] = {name: partial(dpo, kind=name, **settings) for name in PAIR_LOSSES}
    known["sft"] = cross_entropy
    for name in args.loss_type:
        if name not in known:
            raise UsageError(f"trainer.loss_type={name} is not implemented. Use one or more of: {', '.join(known)}.")
    if args.beta <= 0 or not 0 <= args.label_smoothing < 0.5:
        raise UsageError("trainer.beta must be above 0, and trainer.label_smoothing from 0 to less than 0.5.")
    weights = args.loss_weights or [1.0] * len(args.loss_type)
    return [(weight, known[name]) for weight, name in zip(weights, args.loss_type, strict=True)]


def trainer_args(config: Config) -> TrainerArgs:
    """The trainer makes one call for each update, so accumulation is folded into the batch size."""
    trainer = config.trainer | {key: value for key, value in _BEFORE_SIZING.items() if config.trainer[key] == AUTO}
    model = config.model
    _check_trainer(trainer, config.method)
    if model.bits:
        require_extra("qlora", "bitsandbytes")
    device = device_for(trainer)
    if config.sharing.attention == "flex" and device.type != "cuda":
        raise UsageError("FlexAttention has no backward pass on a CPU. Pass sharing.attention=auto.")
    if shards_weights() and os.environ.get("FSDP_VERSION") == "1":
        raise UsageError("tooltune shards with FSDP2. Set fsdp_version: 2 in accelerate's config.")
    dtype = pick_dtype(model, device)
    options = dict(trainer)
    checkpointing = options.get("activation_checkpointing")
    options["activation_checkpointing"] = bool(checkpointing)
    options["per_device_train_batch_size"] *= options.pop("gradient_accumulation_steps")
    defaults = {
        "use_cpu": device.type == "cpu",
        "bf16": dtype == torch.bfloat16 and not options.get("fp16"),
        "fp16": dtype == torch.float16,
    }
    options = defaults | options | {"seed": config.seed, "remove_unused_columns": False}
    common = {key: value for key, value in options.items() if key not in _ONLY_FOR_DPO}
    try:
        trl = _OneDeviceConfig(**common, dataset_kwargs={"skip_prepare_dataset": True})
        preference = DPOConfig(**options) if config.method == "dpo" else None
    except (ValueError, TypeError) as error:
        raise UsageError(f"The trainer.* settings are refused: {first_line(error)}") from error
    terms = _preference_terms(preference) if preference else [(1.0, cross_entropy)]
    terms.append((config.kl.weight, kl_divergence))  # It is 0 where no datum has a reference.
    terms.append((config.kl.margin_weight, lost_margin))
    return TrainerArgs(trl, weighted_sum(*terms), checkpointing, not (preference and preference.disable_dropout))


def lora_config(lora: dict[str, Any], model: ModelConfig) -> LoraConfig:
    _check_names("lora", lora, LoraConfig)
    if not (type(lora["r"]) is int and lora["r"] > 0):
        raise UsageError(f"lora.r={lora['r']} must be a whole number above 0.")
    try:
        return LoraConfig(**{"task_type": "CAUSAL_LM", "revision": model.revision} | lora)
    except (ValueError, TypeError) as error:
        raise UsageError(f"The lora.* settings are refused: {first_line(error)}") from error
