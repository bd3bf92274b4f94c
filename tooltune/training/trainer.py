"""TRL's trainer, fed one optimizer step of prefix trees at a time."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, ProgressCallback
from trl import SFTTrainer

from tooltune.config import SharingConfig
from tooltune.errors import RunError
from tooltune.files import replace_folder
from tooltune.ranks import Ranks
from tooltune.training import kernels, memory
from tooltune.training.batches import Steps, Work
from tooltune.training.examples import Encoded, Tokens
from tooltune.training.forward import TreeLoss
from tooltune.training.tree import build

log = logging.getLogger(__name__)


def checkpoints(folder: Path) -> list[Path]:
    """Whole checkpoints, oldest first."""
    needed = ("trainer_state.json", "scheduler.pt")
    found = [path for path in folder.glob("checkpoint-[0-9]*") if all((path / name).is_file() for name in needed)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


class TreeTrainer(SFTTrainer):
    def __init__(
        self,
        model: Any,
        args: Any,
        tokenizer: Any,
        dataset: Sequence[Encoded],
        sharing: SharingConfig,
        ranks: Ranks,
        checkpointing: bool | None = None,
    ) -> None:
        self.ranks = ranks
        self.spent: Counter[str] = Counter()
        self.seconds = 0.0
        self.tree_loss = TreeLoss(model, sharing.enabled, sharing.attention == "flex")
        if reason := self.tree_loss.check(dataset[0].sequences[0], memory.longest(dataset)):
            log.warning("This model cannot share prefixes exactly, because %s. It trains on plain sequences.", reason)
        self.tree_loss.share = all(ranks.gather(self.tree_loss.share))
        room = min(ranks.gather(memory.tokens_that_fit(model)))
        budget = sharing.token_budget or memory.token_budget(dataset, model.device, room)
        if checkpointing is None and max(budget, memory.longest(dataset)) > room:
            log.info("Checkpointing activations: about %d tokens fit in memory without it.", room)
            args.activation_checkpointing = True
        size = args.per_device_train_batch_size * ranks.size
        self.steps = Steps(dataset, size, args.seed, budget, ranks.size, self.tree_loss.share, sharing.group)
        places = Dataset.from_dict({"trace": range(len(dataset))})
        super().__init__(model, args, data_collator=list, train_dataset=places, processing_class=tokenizer)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.tree_loss.chunked &= not self.is_fsdp_enabled  # FSDP gathers the head only inside the model's forward.
        products = torch.bfloat16 if args.bf16 else torch.float32
        self._plain_cpu = model.device.type == "cpu" and model.dtype == products and not args.fp16
        self._fused = kernels.plain_lora_layers(model) if self._plain_cpu else []

    def get_train_dataloader(self) -> Steps:
        return self.steps

    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        return dataloader.skipping(num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        return [next(epoch_iterator)], None

    def training_step(self, model: Any, inputs: dict[str, Work], num_items_in_batch: Any = None) -> torch.Tensor:
        started, work = time.perf_counter(), inputs["work"]
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        # Dropout then depends only on the step, so a resumed run repeats it.
        torch.manual_seed(hash((self.args.seed, self.state.global_step, self.ranks.rank)) % 2**32)
        mine = work.passes[self.ranks.rank]
        # A rank with nothing to do still joins each collective, with a pass that has no weight.
        count = max(map(len, work.passes)) if self.is_fsdp_enabled else max(1, len(mine))
        total = torch.zeros((), device=self.args.device)
        with self.tree_loss.active(), kernels.fused_lora(self._fused):
            for number in range(count):
                # Ranks average their gradients, hence the factor.
                weight = self.ranks.size / work.labels if number < len(mine) else 0.0
                synced = number == count - 1 or self.is_fsdp_enabled
                with nullcontext() if synced else self.accelerator.no_sync(model):
                    total += self._run_pass(model, mine[number] if weight else [self._filler()], weight)
        if not all(self.ranks.gather(bool(total.isfinite()))):
            raise RunError(
                f"The loss is not finite at step {self.state.global_step + 1}, so training stopped. "
                "Lower trainer.learning_rate, or use a wider model.dtype. Earlier checkpoints are kept."
            )
        self.spent.update(row_tokens=work.row_tokens, computed_tokens=work.computed_tokens)
        self.seconds += time.perf_counter() - started
        return total

    def _filler(self) -> Tokens:
        sample = self.steps.dataset[0].sequences[0]
        return Tokens(sample.ids[-2:], sample.labelled[-2:] | True)

    def _run_pass(self, model: Any, sequences: list[Tokens], weight: float) -> torch.Tensor:
        with self.maybe_activation_offload_context:
            with ExitStack() as stack:
                stack.enter_context(self.compute_loss_context_manager())
                if self._plain_cpu and not self.args.activation_checkpointing:
                    stack.enter_context(kernels.recomputed_gates())
                loss = self.tree_loss(build(sequences), model).sum() * weight
            self.accelerator.backward(loss)
        return loss.detach()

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

    def _get_output_dir(self, trial: Any) -> str:
        return str(Path(self.args.output_dir) / ".partial")

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """`export` writes the card."""

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        # The base model's embeddings never change; trained token rows are saved with the adapter.
        if self.ranks.main:
            self.tree_loss.model.save_pretrained(output_dir, state_dict=state_dict, save_embedding_layers=False)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Written out of sight and then renamed, so that a checkpoint is whole or absent."""
        name, folder = f"checkpoint-{self.state.global_step}", Path(self.args.output_dir)
        if self.ranks.once((folder / name).exists):
            return
        self.ranks.once(lambda: shutil.rmtree(folder / ".partial", ignore_errors=True))
        super()._save_checkpoint(model, trial)
        self.ranks.gather(None)
        self.ranks.once(lambda: self._publish(folder, name))

    def _publish(self, folder: Path, name: str) -> None:
        replace_folder(folder / ".partial" / name, folder / name)
        for old in checkpoints(folder)[: -self.args.save_total_limit] if self.args.save_total_limit else ():
            old.rename(folder / ".partial" / old.name)
        shutil.rmtree(folder / ".partial")

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)
