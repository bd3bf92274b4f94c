"""What a prefix hands to its branches: keys, values and recurrent states, with a way back for their gradients."""

from collections.abc import Hashable, Sequence

import torch


class PrefixStates:
    """The states that one micro-batch left, each under a key that names its layer.

    Branches get them cut off from the prefix's graph. So a branch's backward pass stops at them, and adds to their
    gradients. `backward` then runs the prefix's graph once, for all branches together.
    """

    def __init__(self) -> None:
        self._in_graph: dict[Hashable, torch.Tensor] = {}
        self._cut_off: dict[Hashable, torch.Tensor] = {}

    def keep(self, key: Hashable, states: torch.Tensor) -> None:
        if key in self._in_graph:  # A checkpointed layer runs again in the backward pass.
            return
        self._in_graph[key] = states
        # In fp32, since the gradients of many branches add up in it.
        self._cut_off[key] = states.detach().float().requires_grad_(states.requires_grad)

    def __getitem__(self, key: Hashable) -> torch.Tensor:
        return self._cut_off[key].to(self._in_graph[key].dtype)

    def backward(self, logits: torch.Tensor) -> None:
        """`logits` are the prefix's. They get no gradient, but FSDP's hooks need the pass to start at the output."""
        roots = {logits: torch.zeros_like(logits)}
        for key, states in self._in_graph.items():
            if (gradient := self._cut_off[key].grad) is not None:
                roots[states] = roots.get(states, 0) + gradient.to(states.dtype)  # Layers may share their keys.
        torch.autograd.backward(list(roots), list(roots.values()))
        self._in_graph.clear()  # A checkpointed layer's graph refers back to this, and would keep both alive.


class Handover:
    """One micro-batch's place on the path: the states of the prefixes above it, and its own if it has branches."""

    def __init__(self, past: Sequence[PrefixStates], has_branches: bool) -> None:
        self.past = past
        self.has_branches = has_branches
        self.own = PrefixStates()

    def keep(self, key: Hashable, states: torch.Tensor) -> None:
        if self.has_branches:
            self.own.keep(key, states)

    def along_path(self, key: Hashable, states: torch.Tensor) -> list[torch.Tensor]:
        """For states that every token has: those of each prefix, and then these, which are kept."""
        self.keep(key, states)
        return [*(prefix[key] for prefix in self.past), states]

    def last(self, key: Hashable) -> torch.Tensor | None:
        """For a state that sums up all tokens so far: that of the nearest prefix."""
        return self.past[-1][key] if self.past else None
