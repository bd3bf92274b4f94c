"""Validation splits that keep a conversation, and if asked a tool, on one side."""

from collections.abc import Sequence
from random import Random

from tooltune.data_prep.ledger import Draft
from tooltune.errors import UsageError
from tooltune.utils.similarity import words

_AUTO_SHARE = 0.1
_AUTO_MOST = 200


def split(drafts: Sequence[Draft], share: float | str, by_tools: bool, seed: int) -> tuple[list[Draft], list[Draft]]:
    """The training drafts and the validation drafts. `auto` is a tenth, up to 200, or none if no split exists."""
    if isinstance(share, str):
        held = _held_out(drafts, min(_AUTO_SHARE, _AUTO_MOST / len(drafts)), by_tools, seed)
    elif not (held := _held_out(drafts, share, by_tools, seed)):
        linked = "query or tool" if by_tools else "query"
        raise UsageError(
            f"No validation split of {share:.0%} exists: too many traces share a {linked}. Raise the share."
        )
    return [draft for index, draft in enumerate(drafts) if index not in held], [drafts[index] for index in sorted(held)]


def _held_out(drafts: Sequence[Draft], share: float, by_tools: bool, seed: int) -> set[int]:
    """Traces that open with the same query stay together, so steps and branches cannot leak."""
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        while (parent := leaders.setdefault(key, key)) != key:
            leaders[key] = leaders[parent]
            key = parent
        return key

    queries = [" ".join(words(draft.trace.query)) for draft in drafts]
    for draft, query in zip(drafts, queries, strict=True):
        for call in (call for turn in draft.trace.turns for call in turn.calls if by_tools):
            leaders[leader(f"tool:{call.name}")] = leader(query)
    groups: dict[str, list[int]] = {}
    for index, query in enumerate(queries):
        groups.setdefault(leader(query), []).append(index)
    order = list(groups.values())
    Random(seed).shuffle(order)
    wanted = max(1, round(share * len(drafts)))
    held: set[int] = set()
    for group in order:
        if len(held) < wanted and len(held) + len(group) <= min(2 * wanted, len(drafts) - 1):
            held.update(group)
    return held
