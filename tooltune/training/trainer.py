"""TRL's trainer, fed one whole update at a time, which it walks as a prefix tree."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProgressCallback
from trl import SFTTrainer
from trl.trainer.utils import disable_dropout_in_model

from tooltune.config import KlConfig, SharingConfig
from tooltune.errors import RunError
from tooltune.inference.cuda import hub_kernels
from tooltune.ranks import Ranks
from tooltune.trace import Json
from tooltune.training.args import TrainerArgs
from tooltune.training.data.batching import NO_EXTRAS, Extras, Update, Updates
from tooltune.training.data.datum import Datum, Example, datums_of, longest
from tooltune.training.fused_lora import fused_lora, plain_lora_layers
from tooltune.training.fused_norm import fused_norms, plain_norms
from tooltune.training.losses import Loss
from tooltune.training.losses.reference import Reference
from tooltune.training.null_space import NullSpace
from tooltune.training.prefix_tree.plan import checked_forward, make_plan
from tooltune.utils.files import replace_folder


def checkpoints(folder: Path) -> list[Path]:
    """Whole checkpoints, oldest first."""
    needed = ("trainer_state.json", "scheduler.pt")
    found = [path for path in folder.glob("checkpoint-[0-9]*") if all((path / name).is_file() for name in needed)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


class TreeTrainer(SFTTrainer):
    """Trains with any `Loss`. TRL keeps the optimizer, the schedule, mixed precision, sharding and checkpoints."""

    def __init__(
        self,
        model: PeftModel,
        args: TrainerArgs,
        tokenizer: PreTrainedTokenizerBase,
        dataset: Sequence[Example],
        sharing: SharingConfig,
        ranks: Ranks,
        kl_datums: Sequence[Datum] = (),
        top_k: int = KlConfig.top_k,
        extras: Extras = NO_EXTRAS,
        null_space: NullSpace | None = None,
    ) -> None:
        """`kl_datums` are those of the data set for which the KL term needs the starting model's `top_k` tokens."""
        self.ranks = ranks
        self.spent: Counter[str] = Counter()
        self.seconds = 0.0
        self._loss = args.loss
        self._kl_datums = kl_datums
        self._top_k = top_k
        self._null_space = null_space
        self._lacks_reference = bool(kl_datums) or any(
            datum.rejected and datum.reference_log_prob is None for datum in datums_of(dataset)
        )
        if not args.dropout:
            disable_dropout_in_model(model)
        trl = args.trl
        most_tokens = longest(dataset)
        forward = checked_forward(model, sharing, dataset[0].datums[0], most_tokens, trl.device, ranks)
        self.plan = make_plan(forward, sharing, most_tokens, ranks, args.checkpointing)
        trl.activation_checkpointing = self.plan.checkpointing

        trained = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
        places = Dataset.from_dict({"trace": range(len(dataset))})  # It stands in for `updates`.
        super().__init__(model, trl, data_collator=list, train_dataset=places, processing_class=tokenizer)
        for weight, data in trained.items():  # In QLoRA, TRL casts them to bf16, where small updates are lost.
            weight.data = data.to(weight.device)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        if null_space:
            self.add_callback(null_space)

        traces = trl.per_device_train_batch_size * ranks.size
        self.updates = Updates(
            list(dataset), traces, trl.seed, self.plan.packer, ranks.size, sharing.group, self.is_fsdp_enabled, extras
        )
        products = torch.bfloat16 if trl.bf16 else torch.float32
        can_fuse = model.dtype == products and not trl.fp16 and not self.is_fsdp_enabled
        self._fused = plain_lora_layers(model) if can_fuse else []
        self._norms = plain_norms(model) if model.device.type == "cuda" and not self.is_fsdp_enabled else []

    def get_train_dataloader(self) -> Updates:
        return self.updates

    def get_resumed_dataloader(self, dataloader: Updates, num_batches: int) -> Updates:
        return dataloader.skipping(num_batches)

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Update]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Update]], None]:
        if self._lacks_reference:  # Only now is the model in its precision and its shards.
            self._attach_reference()
        return [next(epoch_iterator)], None

    def _attach_reference(self) -> None:
        started = time.perf_counter()
        folder = Path(self.args.output_dir)
        reference = Reference(self.plan.forward, self.updates, self.ranks, folder, not self.state.global_step)
        with self._running():
            self.updates.dataset[:] = reference.attached(self.updates.dataset, self._kl_datums, self._top_k)
        if self._null_space:
            self._null_space.start(folder, self.ranks, self.args.device, not self.state.global_step)
        self._lacks_reference = False
        self.spent.update(reference_tokens=reference.tokens)
        self.seconds += time.perf_counter() - started

    @contextmanager
    def _running(self) -> Iterator[None]:
        if isinstance(head := self.plan.forward.model.get_output_embeddings(), FSDPModule):
            head.set_reshard_after_forward(False, recurse=False)  # Later chunks of labels need its weights.
        with self.plan.forward.active(), fused_lora(self._fused), fused_norms(self._norms):
            yield

    def training_step(
        self, model: torch.nn.Module, inputs: dict[str, Update], num_items_in_batch: None = None
    ) -> torch.Tensor:
        started = time.perf_counter()
        update = inputs["update"]
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        # Dropout then depends only on the step, so a resumed run repeats it.
        torch.manual_seed(hash((self.args.seed, self.state.global_step, self.ranks.rank)) % 2**32)
        total = self.accumulate(update, self._loss, self.accelerator.backward)
        if self._null_space:
            self._null_space.project_gradients()
        if not all(self.ranks.gather(bool(total.isfinite()))):
            raise RunError(
                f"The loss is not finite at step {self.state.global_step + 1}, so training stopped. "
                "Lower trainer.learning_rate, or use a wider model.dtype. Earlier checkpoints are kept."
            )
        self.spent.update(row_tokens=update.row_tokens, computed_tokens=update.computed_tokens)
        self.seconds += time.perf_counter() - started
        return total

    def accumulate(self, update: Update, loss: Loss, backward: Callable[[torch.Tensor], None]) -> torch.Tensor:
        """Adds the gradient of an update's loss to the weights' own. The ranks' results average to that loss."""
        total = torch.zeros((), device=self.args.device)
        batches = update.by_rank[self.ranks.rank]
        with self._running():
            for prediction in self.plan.forward.walk(batches, offload=self.maybe_activation_offload_context):
                part = loss(prediction, update.datums) * self.ranks.size  # Ranks average their gradients.
                backward(part)
                total += part.detach()
        if self.ranks.size > 1 and not self.is_fsdp_enabled:
            self._average_gradients()
        return total

    def _average_gradients(self) -> None:
        """DDP's own hooks pair each backward pass with the last forward pass, which a prefix's is not."""
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        used = torch.tensor([weight.grad is not None for weight in weights], device=self.args.device)
        flat = torch.cat([*(gradient.flatten().float() for gradient in gradients), used])
        torch.distributed.all_reduce(flat)
        *parts, users = (flat / self.ranks.size).split([*(weight.numel() for weight in weights), len(weights)])
        for weight, part, is_used in zip(weights, parts, users.tolist(), strict=True):
            weight.grad = part.view_as(weight).to(weight.dtype) if is_used else None

    def facts(self) -> Json:
        """How the run was computed, for its record."""
        return {
            "attention": self.plan.forward.attention or "padded",
            "token_budget": self.plan.packer.budget,
            "checkpointing": self.plan.checkpointing,
            "hub_kernels": hub_kernels(),
        }

    def throughput(self) -> dict[str, float]:
        """Effective tokens are those of one row for each step. Times cover the forward and backward passes.

        `computed_tokens` also counts the reference's pass in DPO.
        """
        if not self.seconds:
            return {}
        return {
            "sharing_factor": round(self.spent["row_tokens"] / self.spent["computed_tokens"], 3),
            "effective_tokens_per_second": round(self.spent["row_tokens"] / self.seconds, 1),
            "computed_tokens_per_second": round(self.spent["computed_tokens"] / self.seconds, 1),
            "computed_tokens": self.spent["computed_tokens"] + self.spent["reference_tokens"],
            "training_seconds": round(self.seconds, 1),
        }

    def _get_output_dir(self, trial: None) -> str:
        return str(Path(self.args.output_dir) / ".partial")

    def create_model_card(self, *_: object, **__: object) -> None:
        """`export` writes the card."""

    def _save(self, output_dir: str, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        # The base model's embeddings never change; trained token rows are saved with the adapter.
        if self.ranks.main:
            self.plan.forward.model.save_pretrained(output_dir, state_dict=state_dict, save_embedding_layers=False)

    def _save_checkpoint(self, model: torch.nn.Module, trial: None) -> None:
        """Written out of sight and then renamed, so that a checkpoint is whole or absent."""
        name = f"checkpoint-{self.state.global_step}"
        folder = Path(self.args.output_dir)
        if self.ranks.once((folder / name).exists):
            return
        self.ranks.once(lambda: shutil.rmtree(folder / ".partial", ignore_errors=True))
        super()._save_checkpoint(model, trial)
        self.ranks.gather(None)
        self.ranks.once(lambda: self._publish(folder, name))

    def _publish(self, folder: Path, name: str) -> None:
        replace_folder(folder / ".partial" / name, folder / name)
        if limit := self.args.save_total_limit:
            for old in checkpoints(folder)[:-limit]:
                old.rename(folder / ".partial" / old.name)
        shutil.rmtree(folder / ".partial")

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)
