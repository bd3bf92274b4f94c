"""Stock `SFTTrainer` as the baseline, in each of the settings that might be its fastest."""

import math

import numpy as np
import torch
from datasets import Dataset
from peft import PeftModel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, PreTrainedTokenizerBase
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available
from trl import SFTConfig, SFTTrainer

from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.attention.flash import TAKES_GROUPED_HEADS

_PACK_TOKENS = {"cpu": 1024, "cuda": 8192}
_PADDED_ROWS = {"cpu": 4, "cuda": 8}


def settings_for(rows: list[Datum], device: str) -> list[str]:
    if device == "cuda":
        return ["packed, flash", "padded"]
    # One long row keeps a CPU busy, and padding or a packing mask only adds work.
    median = np.median([len(row.ids) for row in rows])
    return ["one row", "padded", "packed"] if 2 * median <= _PACK_TOKENS["cpu"] else ["one row"]


def trainer(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    updates: list[list[Datum]],
    setting: str,
    common: dict[str, object],
) -> SFTTrainer:
    """`updates` are one epoch's rows. Unless it packs, TRL takes them in this order, and so has the same batches."""
    device = model.device.type
    rows = [row for update in updates for row in update]
    data = Dataset.from_dict(
        {
            "input_ids": [row.ids.tolist() for row in rows],
            "labels": [np.where(row.labelled, row.ids, -100).tolist() for row in rows],
        }
    )
    batch = min(_PADDED_ROWS[device], len(updates[0])) if setting == "padded" else 1
    if "flash" in setting:
        model.config._attn_implementation = flash_attention()
    args = SFTConfig(
        packing=setting.startswith("packed"),
        max_length=max(_PACK_TOKENS[device], *(len(row.ids) for row in rows)),  # Nothing is cut.
        per_device_train_batch_size=batch,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        **common,
    )
    args._n_gpu = min(args.n_gpu, 1)
    stock = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    labels = sum(label != -100 for row in stock.train_dataset["labels"] for label in row)
    assert labels == sum(len(row.labels) for row in rows)
    stock.args.gradient_accumulation_steps = math.ceil(len(stock.train_dataset) / batch / len(updates))
    return stock


def flash_attention() -> str:
    """The flash-attn package if it is installed. Else torch's own flash kernel, since the Hub's needs a download."""
    if is_flash_attn_3_available():
        return "flash_attention_3"
    if is_flash_attn_2_available():
        return "flash_attention_2"
    AttentionInterface.register("torch_varlen", _packed_attention)
    return "torch_varlen"


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """TRL's collator gives the bounds of the sequences in a pack."""
    if not TAKES_GROUPED_HEADS:
        key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
    by_token = [each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value)]
    bounds = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    options = {"enable_gqa": True} if TAKES_GROUPED_HEADS else {}
    output = varlen_attn(*by_token, *bounds, scale=scaling, window_size=(-1, 0), **options)
    return output.unflatten(0, (len(query), -1)), None
