"""Two evaluations side by side, item by item. The report and the study both compare this way."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tooltune.scoring.items import Verdict
from tooltune.scoring.stats import paired_interval

ALL_ITEMS = "all items"


@dataclass(frozen=True)
class Comparison:
    """Strict verdicts on the same items. The counters hold the kinds of error that went away, and the new ones."""

    items: int
    errors_mended: Counter[str]
    errors_made: Counter[str]

    @property
    def difference(self) -> float:
        """The share that is right after, less the share that was right before."""
        return (self.errors_mended.total() - self.errors_made.total()) / self.items

    @property
    def interval(self) -> tuple[float, float]:
        return paired_interval(self.errors_mended.total(), self.errors_made.total(), self.items)


def compare(before: Iterable[Verdict], after: Iterable[Verdict]) -> dict[str, Comparison]:
    """On the items that both scored: a comparison for each category, and one over `ALL_ITEMS`."""
    before_by_id = {verdict.id: verdict for verdict in before}
    pairs = [(before_by_id[verdict.id], verdict) for verdict in after if verdict.id in before_by_id]
    groups: dict[str, list[tuple[Verdict, Verdict]]] = {}
    for old, new in pairs:
        groups.setdefault(new.category, []).append((old, new))
    if pairs:
        groups[ALL_ITEMS] = pairs
    return {name: _compare(group) for name, group in groups.items()}


def _compare(pairs: list[tuple[Verdict, Verdict]]) -> Comparison:
    mended = Counter(str(old.error) for old, new in pairs if new.strict and not old.strict)
    made = Counter(str(new.error) for old, new in pairs if old.strict and not new.strict)
    return Comparison(len(pairs), mended, made)
