"""TRL's trainer, fed the passes of one update at a time."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProgressCallback
from trl import SFTConfig, SFTTrainer

from tooltune.config import SharingConfig
from tooltune.errors import RunError
from tooltune.files import replace_folder
from tooltune.generation.cuda import hub_kernels
from tooltune.ranks import Ranks
from tooltune.trace import Json
from tooltune.training import kernels
from tooltune.training.batches import UpdatePasses, Updates
from tooltune.training.examples import Encoded, Tokens
from tooltune.training.passes import Pass
from tooltune.training.plan import make_plan


def checkpoints(folder: Path) -> list[Path]:
    """Whole checkpoints, oldest first."""
    needed = ("trainer_state.json", "scheduler.pt")
    found = [path for path in folder.glob("checkpoint-[0-9]*") if all((path / name).is_file() for name in needed)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


class TreeTrainer(SFTTrainer):
    def __init__(
        self,
        model: PeftModel,
        args: SFTConfig,
        tokenizer: PreTrainedTokenizerBase,
        dataset: Sequence[Encoded],
        sharing: SharingConfig,
        ranks: Ranks,
        checkpointing: bool | None = None,
    ) -> None:
        """`checkpointing` is the user's choice, or None to have it chosen."""
        self.ranks = ranks
        self.spent: Counter[str] = Counter()
        self.seconds = 0.0
        self.plan = make_plan(model, args, dataset, sharing, ranks, checkpointing)
        self.updates = self.plan.updates
        args.activation_checkpointing = self.plan.budget.checkpointing
        args.ddp_find_unused_parameters = args.ddp_find_unused_parameters or self.plan.has_unused_weights
        places = Dataset.from_dict({"trace": range(len(dataset))})
        super().__init__(model, args, data_collator=list, train_dataset=places, processing_class=tokenizer)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        products = torch.bfloat16 if args.bf16 else torch.float32
        can_fuse = model.dtype == products and not args.fp16 and not self.is_fsdp_enabled
        self._fused = kernels.plain_lora_layers(model) if can_fuse else []

    def get_train_dataloader(self) -> Updates:
        return self.updates

    def get_resumed_dataloader(self, dataloader: Updates, num_batches: int) -> Updates:
        return dataloader.skipping(num_batches)

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, UpdatePasses]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, UpdatePasses]], None]:
        return [next(epoch_iterator)], None

    def training_step(
        self, model: torch.nn.Module, inputs: dict[str, UpdatePasses], num_items_in_batch: None = None
    ) -> torch.Tensor:
        started = time.perf_counter()
        update = inputs["update"]
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        if isinstance(head := self.plan.loss.model.get_output_embeddings(), FSDPModule):
            head.set_reshard_after_forward(False, recurse=False)  # Later chunks of labels need its weights.
        # Dropout then depends only on the step, so a resumed run repeats it.
        torch.manual_seed(hash((self.args.seed, self.state.global_step, self.ranks.rank)) % 2**32)
        passes = self._weighted_passes(update)
        total = torch.zeros((), device=self.args.device)
        with self.plan.loss.active(), kernels.fused_lora(self._fused):
            for number, (sequences, weight) in enumerate(passes, 1):
                synced = number == len(passes) or self.is_fsdp_enabled
                with nullcontext() if synced else self.accelerator.no_sync(model):
                    total += self._run_pass(model, sequences, weight)
        if not all(self.ranks.gather(bool(total.isfinite()))):
            raise RunError(
                f"The loss is not finite at step {self.state.global_step + 1}, so training stopped. "
                "Lower trainer.learning_rate, or use a wider model.dtype. Earlier checkpoints are kept."
            )
        self.spent.update(row_tokens=update.row_tokens, computed_tokens=update.computed_tokens)
        self.seconds += time.perf_counter() - started
        return total

    def _weighted_passes(self, update: UpdatePasses) -> list[tuple[Pass, float]]:
        """This rank's passes. One with too few still joins each collective, with passes that have no weight."""
        weight = self.ranks.size / update.labels  # Ranks average their gradients.
        passes = [(sequences, weight) for sequences in update.by_rank[self.ranks.rank]]
        collectives = max(map(len, update.by_rank)) if self.is_fsdp_enabled else 1
        sample = self.updates.dataset[0].sequences[0]
        filler = Tokens(sample.ids[-2:], sample.labelled[-2:] | True)
        return passes + [([filler], 0.0)] * (collectives - len(passes))

    def _run_pass(self, model: torch.nn.Module, sequences: Pass, weight: float) -> torch.Tensor:
        with self.maybe_activation_offload_context:
            with self.compute_loss_context_manager():
                loss = self.plan.loss(sequences, model).sum() * weight
            self.accelerator.backward(loss)
        return loss.detach()

    def facts(self) -> Json:
        """How the run was computed, for its record."""
        return {
            "attention": self.plan.loss.attention or "padded",
            "token_budget": self.plan.budget.packer.budget,
            "checkpointing": self.plan.budget.checkpointing,
            "hub_kernels": hub_kernels(),
        }

    def throughput(self) -> dict[str, float]:
        """Effective tokens are those of one row for each step. Times cover the forward and backward passes."""
        if not self.seconds:
            return {}
        return {
            "sharing_factor": round(self.spent["row_tokens"] / self.spent["computed_tokens"], 3),
            "effective_tokens_per_second": round(self.spent["row_tokens"] / self.seconds, 1),
            "computed_tokens_per_second": round(self.spent["computed_tokens"] / self.seconds, 1),
            "training_seconds": round(self.seconds, 1),
        }

    def _get_output_dir(self, trial: None) -> str:
        return str(Path(self.args.output_dir) / ".partial")

    def create_model_card(self, *_: object, **__: object) -> None:
        """`export` writes the card."""

    def _save(self, output_dir: str, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        # The base model's embeddings never change; trained token rows are saved with the adapter.
        if self.ranks.main:
            self.plan.loss.model.save_pretrained(output_dir, state_dict=state_dict, save_embedding_layers=False)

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
