"""The loss of a prefix tree, with logits only where there is a label."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from tooltune.errors import first_line
from tooltune.training.attention import Layout, tree_attention_in
from tooltune.training.examples import Tokens
from tooltune.training.tree import Tree, build

# Logits held at once, in values.
_CHUNK_VALUES = {"cpu": 2**24, "cuda": 2**28}


class TreeLoss:
    """With `share` off, a tree must be one sequence, and the model's own attention runs it."""

    def __init__(self, model: Any, share: bool = True, flex: bool = False) -> None:
        self.model, self.share, self.flex = model, share, flex
        self.chunked = False
        self.windows_seen: set[int | None] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        with tree_attention_in(self.model) if self.share else nullcontext():
            yield

    def __call__(self, tree: Tree, wrapped: Any = None) -> torch.Tensor:
        """The loss of each label. `wrapped` is the model inside DDP or FSDP, if it is."""
        device, head = self.model.device, self.model.get_output_embeddings()
        ids, positions, sources, labels = (
            torch.from_numpy(each).to(device) for each in (tree.ids, tree.positions, tree.sources, tree.labels)
        )
        size = max(1, _CHUNK_VALUES.get(device.type, 2**24) // len(head.weight)) if self.chunked else len(labels)
        chunks: list[torch.Tensor] = []

        def only_labelled(_head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            chunks.extend(inputs[0].index_select(1, sources).split(size, 1))
            return (chunks[0],)

        layout = Layout(tree, device, self.flex)
        extras = {"position_ids": positions[None], "tree_layout": layout} if self.share else {}
        with head.register_forward_pre_hook(only_labelled):
            logits = (wrapped or self.model)(input_ids=ids[None], use_cache=False, **extras).logits
        self.windows_seen |= layout.windows_seen
        losses = [cross_entropy(logits[0].float(), labels[:size], reduction="none")]
        for chunk, part in zip(chunks[1:], labels.split(size)[1:], strict=True):
            losses.append(checkpoint(self._chunk_loss, chunk, part, use_reentrant=False))
        return torch.cat(losses)

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with torch.autocast(hidden.device.type, self.model.dtype, enabled=self.model.dtype != torch.float32):
            logits = self.model.get_output_embeddings()(hidden)
        cap = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        return (torch.tanh(logits / cap) * cap if cap else logits).float()

    def _chunk_loss(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self._logits(hidden)[0], labels, reduction="none")

    @torch.no_grad()
    def check(self, sample: Tokens, longest: int) -> str | None:
        """Tries the fast paths against the plain model. Turns sharing off, and says why, if it is not exact."""
        was_training = self.model.training
        self.model.eval()
        try:
            self.chunked = self._head_is_plain(sample)
            reason = self._why_not_exact(sample, longest) if self.share else None
        finally:
            self.model.train(was_training)
        self.share &= reason is None
        return reason

    def _head_is_plain(self, sample: Tokens) -> bool:
        """Later chunks bypass the model, so it must do nothing to its logits that `_logits` does not."""
        seen: list[torch.Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            ids = torch.from_numpy(sample.ids[None, :4]).long().to(self.model.device)
            logits = self.model(input_ids=ids, use_cache=False).logits
        return torch.allclose(logits.float(), self._logits(seen[0]), rtol=1e-4, atol=1e-5)

    def _why_not_exact(self, sample: Tokens, longest: int) -> str | None:
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if odd := kinds - {"full_attention", "sliding_attention"}:
            return f"it has {min(odd)} layers"
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
            return "its positions depend on the length of the batch"
        branches = _branches(sample.ids)
        plain = torch.cat([TreeLoss(self.model, share=False)(build([branch])) for branch in branches])
        try:
            with self.active():
                shared = self(build(branches))
        except Exception as error:  # A model outside the attention interface can fail in any way.
            return f"it does not take tree attention ({first_line(error)})"
        if not self.windows_seen:
            return "it does not use transformers' attention interface"
        window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds or not kinds else None
        if window and window < longest and window not in self.windows_seen:
            return "it applies its sliding window outside the attention interface"
        # Rounding in 16 bits, and 8-bit outlier scaling, differ from batch to batch.
        exact = self.model.dtype == torch.float32 and not getattr(self.model, "is_loaded_in_8bit", False)
        gap = (shared - plain).abs().mean() / plain.abs().mean()
        return (
            None if gap < (2e-5 if exact else 2e-2) else f"its loss on a tree differs from plain sequences by {gap:.1e}"
        )


def _branches(ids: np.ndarray) -> Sequence[Tokens]:
    """Two short sequences that fork after a few tokens, in tree order."""
    ids = np.resize(ids[-40:], 40)
    pair = [ids[:24], np.concatenate([ids[:8], ids[24:]])]
    return [Tokens(each, np.arange(24) > 0) for each in sorted(pair, key=lambda each: each[:-1].tobytes())]
