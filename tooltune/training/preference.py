"""`method=dpo`: TRL's `DPOTrainer`, with each prompt run once for all the pairs that share it."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer

from tooltune import progress
from tooltune.errors import UsageError
from tooltune.files import read_json, write_json
from tooltune.training.batches import UpdatePasses
from tooltune.training.examples import Pair, rows_of
from tooltune.training.passes import Pass
from tooltune.training.preference_losses import LOSSES, SFT, Margins
from tooltune.training.trainer import TreeTraining

_REFERENCE = "reference.json"


class PairTrainer(TreeTraining, DPOTrainer):
    """The reference is the model as it starts. Its log-probabilities are computed once, and saved."""

    _reference: dict[Pair, list[float]] | None = None

    def _set_up(self, model: PeftModel, args: DPOConfig, places: Dataset, tokenizer: PreTrainedTokenizerBase) -> None:
        DPOTrainer.__init__(self, model, None, args, list, places, processing_class=tokenizer)
        if "ref" in model.peft_config:  # TRL's copy of the adapter, for a reference that runs at every step.
            model.delete_adapter("ref")

    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        return dataset

    def _before_update(self, model: torch.nn.Module) -> None:
        if self._reference is not None:
            return
        file = Path(self.args.output_dir) / _REFERENCE
        pairs = cast(list[Pair], [trace.sequences[0] for trace in self.updates.dataset])
        if not self.ranks.once(file.exists):
            if self.state.global_step:
                raise UsageError(f"{file} is missing, and the run cannot go on without it. Restore it from a copy.")
            computed = self._log_probabilities_of_all(model, pairs)
            self.ranks.once(lambda: write_json(file, computed))
        self._reference = dict(zip(pairs, self.ranks.once(lambda: read_json(file)), strict=True))

    @torch.no_grad()
    def _log_probabilities_of_all(self, model: torch.nn.Module, pairs: Sequence[Pair]) -> list[list[float]]:
        """All pairs are laid out as one update, so that each prefix runs as seldom as the budget allows."""
        everything = self.updates.passes(list(range(len(pairs))))
        places = {pair: place for place, pair in enumerate(pairs)}
        found: dict[int, list[float]] = {}
        model.eval()
        for one in progress.shown(self._own_passes(everything), "Running the reference", "passes"):
            if not one:
                self._filler_loss(model)
                continue
            with self.compute_loss_context_manager():
                values = self._log_probabilities(model, one).tolist()
            found |= {places[cast(Pair, pair)]: sides for pair, sides in zip(one, values, strict=True)}
        model.train()
        self.spent.update(reference_tokens=everything.computed_tokens)
        for others in self.ranks.gather(found):
            found = found | others
        return [found[place] for place in range(len(pairs))]

    def _log_probabilities(self, model: torch.nn.Module, one: Pass) -> torch.Tensor:
        """A row for each pair: that of the chosen reply, and that of the rejected one."""
        return -self.plan.loss.by_sequence(rows_of(one), model).view(-1, 2)

    def _pass_loss(self, model: torch.nn.Module, one: Pass, update: UpdatePasses) -> torch.Tensor:
        assert self._reference is not None
        now = self._log_probabilities(model, one)
        gains = now - now.new_tensor([self._reference[cast(Pair, pair)] for pair in one])
        lengths = now.new_tensor([len(row.labels) for row in rows_of(one)]).view(-1, 2)
        margins = Margins(gains[:, 0], gains[:, 1], lengths[:, 0], lengths[:, 1], self.beta, self.label_smoothing)
        pairs = sum(len(each) for passes in update.by_rank for each in passes)
        total = now.new_zeros(())
        for name, weight in zip(self.loss_types, self.loss_weights, strict=True):
            if name == SFT:  # A mean over the update's chosen tokens, where the others are means over its pairs.
                total = total - weight * now[:, 0].sum() / update.labels
            else:
                total = total + weight * LOSSES[name](margins).sum() / pairs
        return total
