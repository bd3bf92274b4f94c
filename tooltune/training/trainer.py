"""TRL's trainers, fed the passes of one update at a time."""

import shutil
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProgressCallback, Trainer, TrainingArguments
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


class TreeTraining(Trainer):
    """What SFT and DPO have in common. It stands before one of TRL's trainers, in a subclass that gives the loss."""

    def __init__(
        self,
        model: PeftModel,
        args: TrainingArguments,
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
        self._set_up(model, args, places, tokenizer)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        products = torch.bfloat16 if args.bf16 else torch.float32
        can_fuse = model.dtype == products and not args.fp16 and not self.is_fsdp_enabled
        self._fused = kernels.plain_lora_layers(model) if can_fuse else []

    @abstractmethod
    def _set_up(
        self, model: PeftModel, args: TrainingArguments, places: Dataset, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        """Initialises TRL's trainer. `places` stands in for the data, which comes from `updates`."""

    @abstractmethod
    def _pass_loss(self, model: torch.nn.Module, one: Pass, update: UpdatePasses) -> torch.Tensor:
        """This pass's part of the update's loss."""

    def _before_update(self, model: torch.nn.Module) -> None:
        """Is called with the model ready to run, inside DDP or FSDP."""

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
        passes = self._own_passes(update)
        total = torch.zeros((), device=self.args.device)
        with self.plan.loss.active(), kernels.fused_lora(self._fused):
            self._before_update(model)
            # Dropout then depends only on the step, so a resumed run repeats it.
            torch.manual_seed(hash((self.args.seed, self.state.global_step, self.ranks.rank)) % 2**32)
            for number, one in enumerate(passes, 1):
                synced = number == len(passes) or self.is_fsdp_enabled
                with nullcontext() if synced else self.accelerator.no_sync(model):
                    total += self._run_pass(model, one, update)
        if not all(self.ranks.gather(bool(total.isfinite()))):
            raise RunError(
                f"The loss is not finite at step {self.state.global_step + 1}, so training stopped. "
                "Lower trainer.learning_rate, or use a wider model.dtype. Earlier checkpoints are kept."
            )
        self.spent.update(row_tokens=update.row_tokens, computed_tokens=update.computed_tokens)
        self.seconds += time.perf_counter() - started
        return total

    def _own_passes(self, update: UpdatePasses) -> list[Pass]:
        """This rank's passes. One with too few still joins each collective, with empty ones."""
        passes = update.by_rank[self.ranks.rank]
        collectives = max(map(len, update.by_rank)) if self.is_fsdp_enabled else 1
        return passes + [[] for _ in range(collectives - len(passes))]

    def _filler_loss(self, model: torch.nn.Module) -> torch.Tensor:
        sample = self.updates.dataset[0].sequences[0]
        filler = Tokens(sample.ids[-2:], sample.labelled[-2:] | True)
        return self.plan.loss([filler], model).sum() * 0.0

    def _run_pass(self, model: torch.nn.Module, one: Pass, update: UpdatePasses) -> torch.Tensor:
        with self.maybe_activation_offload_context:
            with self.compute_loss_context_manager():
                loss = self._pass_loss(model, one, update) if one else self._filler_loss(model)
            loss = loss * self.ranks.size  # Ranks average their gradients.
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


class TreeTrainer(TreeTraining, SFTTrainer):
    def _set_up(self, model: PeftModel, args: SFTConfig, places: Dataset, tokenizer: PreTrainedTokenizerBase) -> None:
        SFTTrainer.__init__(self, model, args, data_collator=list, train_dataset=places, processing_class=tokenizer)

    def _pass_loss(self, model: torch.nn.Module, one: Pass, update: UpdatePasses) -> torch.Tensor:
        return self.plan.loss(one, model).sum() / update.labels
