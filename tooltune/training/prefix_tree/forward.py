"""Runs micro-batches through the model, depth first, with logits only where there is a label."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tooltune.inference.cuda import without_cudnn_attention
from tooltune.training.data.datum import Datum, rows_of
from tooltune.training.prefix_tree.attention.interface import TreeAttention, tree_attention_in
from tooltune.training.prefix_tree.attention.layer import Layer
from tooltune.training.prefix_tree.micro_batches import MicroBatch
from tooltune.training.prefix_tree.recurrent import TreeRecurrence, tree_recurrence_in
from tooltune.training.prefix_tree.states import Handover, PrefixStates
from tooltune.training.prefix_tree.tree import build

# Logits held at once, in values.
_CHUNK_VALUES = {"cpu": 2**24, "cuda": 2**28}
_NO_OFFLOAD = nullcontext()


@dataclass(frozen=True)
class Prediction:
    """The model's log-probabilities for some datums, with a line for each label, row after row.

    The first column is the label's. The others are those of the top tokens, if there are any; `ids` names them all.
    """

    datums: Sequence[Datum]
    log_probs: torch.Tensor
    ids: torch.Tensor

    @property
    def rows(self) -> list[Datum]:
        return rows_of(self.datums)

    def by_row(self, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Splits anything that has a line for each label."""
        return values.split([len(row.labels) for row in self.rows])

    def row_log_probs(self) -> torch.Tensor:
        """For each row, the log-probability of all its labels together."""
        return torch.stack([part.sum() for part in self.by_row(self.log_probs[:, 0])])


@dataclass
class LayersSeen:
    """What the model's layers have asked of a tree, for the self-check."""

    attention: set[Layer] = field(default_factory=set)
    convolved: set[int] = field(default_factory=set)
    scanned: set[int] = field(default_factory=set)


@dataclass
class Forward:
    """A model's forward pass over micro-batches. `attention` names the tree's kernel; None runs padded rows."""

    model: PreTrainedModel
    device: torch.device
    attention: str | None = None
    chunked: bool = False
    # Above 0, predictions hold so many of the model's own top tokens, in place of the reference's.
    top_k: int = 0
    seen: LayersSeen = field(default_factory=LayersSeen)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Must be open around both the forward and the backward passes."""
        with ExitStack() as stack:
            stack.enter_context(without_cudnn_attention())
            if self.attention:
                stack.enter_context(tree_attention_in(self.model))
                stack.enter_context(tree_recurrence_in(self.model))
            yield

    def walk(
        self,
        batches: Sequence[MicroBatch],
        past: Sequence[PrefixStates] = (),
        offload: AbstractContextManager[object] = _NO_OFFLOAD,
    ) -> Iterator[Prediction]:
        """Yields each group's prediction. The caller runs its backward pass before asking for the next.

        A prefix's own backward pass runs here, after all its branches. So memory holds one path, and one group.
        """
        for batch in batches:
            # Offloading expects each forward pass to be followed by its backward pass.
            with _NO_OFFLOAD if batch.branches else offload:
                yield from self._visit(batch, past if batch.past else (), offload)

    def _visit(
        self, batch: MicroBatch, past: Sequence[PrefixStates], offload: AbstractContextManager[object]
    ) -> Iterator[Prediction]:
        handover = Handover(past, has_branches=any(branch.past for branch in batch.branches))
        log_probs, ids = self._on_tree(batch, handover) if self.attention else self._padded(batch, handover)
        yield from self.walk(batch.branches, [*past, handover.own], offload)
        if batch.datums:
            yield Prediction(batch.datums, log_probs, ids)
        elif log_probs.requires_grad:
            handover.own.backward(log_probs)

    def _on_tree(self, batch: MicroBatch, handover: Handover) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.attention is not None
        tree = build(batch.rows, batch.past)
        attention = TreeAttention(tree, handover, self.device, self.attention)
        recurrence = TreeRecurrence(tree, handover, self.device)
        positions = self._tensor(tree.positions[None, tree.past :])
        extras = {"position_ids": positions, "tree_attention": attention, "tree_recurrence": recurrence}
        found = self._run(tree.ids[None], tree.sources, _targets(batch.rows), handover, extras)
        self.seen.attention |= attention.layers
        self.seen.convolved |= recurrence.convolved
        self.seen.scanned |= recurrence.scanned
        return found

    def _padded(self, batch: MicroBatch, handover: Handover) -> tuple[torch.Tensor, torch.Tensor]:
        """Padding on the right needs no mask in a causal model."""
        width = max(len(row.inputs) for row in batch.rows)
        ids = np.stack([np.pad(row.inputs, (0, width - len(row.inputs)), mode="edge") for row in batch.rows])
        sources = [number * width + np.flatnonzero(row.predicts) for number, row in enumerate(batch.rows)]
        return self._run(ids, np.concatenate(sources), _targets(batch.rows), handover, {})

    def _run(
        self, ids: np.ndarray, sources: np.ndarray, targets: np.ndarray, handover: Handover, extras: dict[str, object]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The first chunk of labels goes through the model's own head, as FSDP expects. The rest follow it."""
        if not len(targets):  # A prefix has no label, but its backward pass must start at the head.
            sources, targets = np.array([-1]), np.zeros((1, 1), np.int64)
        head = self.model.get_output_embeddings()
        values = _CHUNK_VALUES.get(self.device.type, _CHUNK_VALUES["cpu"])
        size = max(1, values // len(head.weight)) if self.chunked else len(targets)
        hidden_chunks: list[torch.Tensor] = []

        def only_labelled(_head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            # A label inside a prefix is predicted by the group that its datum is in, so a loss sees all of a datum.
            hidden = torch.cat(handover.along_path("hidden", inputs[0].flatten(0, 1)))
            hidden_chunks.extend(hidden.index_select(0, self._tensor(sources % len(hidden))).split(size))
            return (hidden_chunks[0][None],)

        with head.register_forward_pre_hook(only_labelled):
            logits = self.model(input_ids=self._tensor(ids), use_cache=False, **extras).logits
        target_chunks = self._tensor(targets).split(size)
        chunks = [self._read(logits[0], target_chunks[0])]
        for hidden, chunk in zip(hidden_chunks[1:], target_chunks[1:], strict=True):
            chunks.append(checkpoint(self._read_hidden, hidden, chunk, use_reentrant=False))
        log_probs, read_ids = zip(*chunks, strict=True)
        return torch.cat(log_probs), torch.cat(read_ids)

    def _read(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.top_k:
            targets = torch.cat([targets[:, :1], logits.topk(min(self.top_k, logits.shape[1])).indices], 1)
        return logits.log_softmax(-1, dtype=torch.float32).gather(1, targets), targets

    def _read_hidden(self, hidden: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._read(head_logits(self.model, hidden), targets)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device, torch.long)


def _targets(rows: Sequence[Datum]) -> np.ndarray:
    """For each label, the tokens whose log-probabilities are read: itself, and then the reference's top tokens."""
    width = max((row.reference_top.ids.shape[1] for row in rows if row.reference_top), default=0)
    tops = [row.reference_top.ids if row.reference_top else np.zeros((len(row.labels), width), int) for row in rows]
    return np.column_stack([np.concatenate([row.labels for row in rows]), np.concatenate(tops)])


def head_logits(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    """What the model does after its last layer. The self-check tries that this is all that it does."""
    config = model.config.get_text_config()
    with torch.autocast(hidden.device.type, model.dtype, enabled=model.dtype != torch.float32):
        # Without the module's hooks. FSDP's would take this for a new pass, and the weights are still gathered.
        logits = model.get_output_embeddings().forward(hidden)
    if factor := getattr(config, "logit_scale", None):  # Cohere
        logits = logits * factor
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        logits = torch.tanh(logits / cap) * cap
    return logits.float()
