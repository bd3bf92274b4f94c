"""The loss of one pass, with logits only where there is a label."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tooltune.generation.cuda import without_cudnn_attention
from tooltune.training.attention.interface import TreeAttention, tree_attention_in
from tooltune.training.attention.layer import Layer
from tooltune.training.examples import Tokens
from tooltune.training.tree import build, in_tree_order

# Logits held at once, in values.
_CHUNK_VALUES = {"cpu": 2**24, "cuda": 2**28}


@dataclass
class PassLoss:
    """`attention` names the kernel that runs a pass as a prefix tree. With None, a pass is a padded batch."""

    model: PreTrainedModel
    device: torch.device
    attention: str | None = None
    chunked: bool = False
    layers_seen: set[Layer] = field(default_factory=set)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Must be open around both the forward and the backward pass."""
        with without_cudnn_attention(), tree_attention_in(self.model) if self.attention else nullcontext():
            yield

    def __call__(self, sequences: Sequence[Tokens], wrapped: torch.nn.Module | None = None) -> torch.Tensor:
        """The loss of each label. `wrapped` is the model inside DDP or FSDP, if it is."""
        model = self.model if wrapped is None else wrapped
        if self.attention is None:
            return self._losses(model, *_padded(sequences))
        tree = build(sequences)
        attention = TreeAttention(tree, self.device, self.attention)
        positions = self._tensor(tree.positions[None])
        losses = self._losses(
            model, tree.ids[None], tree.sources, tree.labels, position_ids=positions, tree_attention=attention
        )
        self.layers_seen |= attention.layers
        return losses

    def by_sequence(self, sequences: Sequence[Tokens], wrapped: torch.nn.Module | None = None) -> torch.Tensor:
        """The sum of each sequence's losses, in the order in which they are given."""
        laid_out = [placed.tokens for placed in in_tree_order(sequences)] if self.attention else sequences
        parts = self(laid_out, wrapped).split([len(tokens.labels) for tokens in laid_out])
        sums = {tokens: part.sum() for tokens, part in zip(laid_out, parts, strict=True)}
        return torch.stack([sums[tokens] for tokens in sequences])

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device, torch.long)

    def _losses(
        self, model: torch.nn.Module, ids: np.ndarray, sources: np.ndarray, labels: np.ndarray, **extras: object
    ) -> torch.Tensor:
        """The first chunk of labels goes through the model's own head, as DDP and FSDP expect. The rest follow it."""
        head = self.model.get_output_embeddings()
        values = _CHUNK_VALUES.get(self.device.type, _CHUNK_VALUES["cpu"])
        size = max(1, values // len(head.weight)) if self.chunked else len(labels)
        places = self._tensor(sources)
        label_chunks = self._tensor(labels).split(size)
        hidden_chunks: list[torch.Tensor] = []

        def only_labelled(_head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            hidden_chunks.extend(inputs[0].flatten(0, 1).index_select(0, places).split(size))
            return (hidden_chunks[0][None],)

        with head.register_forward_pre_hook(only_labelled):
            logits = model(input_ids=self._tensor(ids), use_cache=False, **extras).logits
        losses = [cross_entropy(logits[0].float(), label_chunks[0], reduction="none")]
        for hidden, chunk in zip(hidden_chunks[1:], label_chunks[1:], strict=True):
            losses.append(checkpoint(self._chunk_loss, hidden, chunk, use_reentrant=False))
        return torch.cat(losses)

    def _chunk_loss(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(head_logits(self.model, hidden), labels, reduction="none")


def head_logits(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    """What the model does after its last layer. `check` tries that this is all that it does."""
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


def _padded(sequences: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids, and each label with the place that predicts it. Padding on the right needs no mask in a causal model."""
    width = max(len(tokens.inputs) for tokens in sequences)
    ids = np.stack([np.pad(tokens.inputs, (0, width - len(tokens.inputs)), mode="edge") for tokens in sequences])
    sources = [row * width + np.flatnonzero(tokens.predicts) for row, tokens in enumerate(sequences)]
    return ids, np.concatenate(sources), np.concatenate([tokens.labels for tokens in sequences])
