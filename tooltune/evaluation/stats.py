"""Counts by category, the leaderboard's averages, 95% intervals, and comparisons item by item."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from tooltune.envs.bfcl import LIVE_AST, NON_LIVE, PYTHON, multi_turn
from tooltune.envs.verdicts import Verdict
from tooltune.store.records import Counts, VerdictKind
from tooltune.trace import Json

_Z = 1.959964
ALL_ITEMS = "all items"


def tally(verdicts: Sequence[Verdict], attempts: int = 1) -> dict[str, Counts]:
    """The counts of each category, in the order in which the categories first appear."""
    by_category: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        by_category.setdefault(verdict.category, []).append(verdict)
    return {category: _counts(part, attempts) for category, part in by_category.items()}


def _counts(verdicts: Sequence[Verdict], attempts: int) -> Counts:
    errors = Counter(verdict.error for verdict in verdicts if verdict.error)
    measures: Json = {name: round(fmean(each.measures[name] for each in verdicts), 4) for name in verdicts[0].measures}
    if attempts > 1:
        passes = Counter(verdict.id for verdict in verdicts if verdict.strict)
        always = sum(count == attempts for count in passes.values())
        measures |= {"attempts": attempts, "all_attempts": round(always * attempts / len(verdicts), 4)}
    if any(verdict.calls_right is not None for verdict in verdicts):
        measures["calls_right"] = sum(bool(verdict.calls_right) for verdict in verdicts)
        measures["unwanted_writes"] = sum(verdict.unwanted_writes for verdict in verdicts)
    if violations := Counter(each.rule for verdict in verdicts for each in verdict.violations):
        measures["violations"] = dict(violations.most_common())
    if unjudged := sum(verdict.unjudged for verdict in verdicts):
        measures["unjudged"] = unjudged
    return Counts(
        correct=sum(verdict.valid for verdict in verdicts),
        strict=sum(verdict.strict for verdict in verdicts),
        total=len(verdicts),
        errors=dict(errors.most_common()),
        **measures,
    )


def averages(categories: Mapping[str, Counts], kind: VerdictKind) -> dict[str, float]:
    """Each average whose categories were all scored. None is BFCL's "overall", of which single-turn is only 30%."""
    rates = {name: counts.rate(kind) for name, counts in categories.items()}
    means = {
        "simple AST": NON_LIVE[:3],
        "non-live AST": ["simple AST", *PYTHON[1:]],
        "Python mean": PYTHON,
        "irrelevance mean": ["irrelevance", "live_irrelevance"],
        "multi-turn mean": multi_turn.CATEGORIES,
    }
    for name, parts in means.items():
        if all(part in rates for part in parts):
            rates[name] = fmean(rates[part] for part in parts)
    if all(part in categories for part in LIVE_AST):
        rates["live AST"] = fmean([rates[part] for part in LIVE_AST], [categories[part].total for part in LIVE_AST])
    return {name: rate for name, rate in rates.items() if name not in categories}


def wilson(correct: float, total: float) -> tuple[float, float]:
    """The ends of Wilson's 95% interval for a share."""
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """Agresti and Min's 95% interval for a difference on the same items, which holds up on few of them."""
    size = total + 2
    centre = (gained - lost) / size
    half = _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / size) / size
    return max(-1.0, centre - half), min(1.0, centre + half)


@dataclass(frozen=True)
class Comparison:
    """Strict verdicts on the same items. The counters hold the kinds of error that went away, and the new ones."""

    items: int
    errors_mended: Counter[str]
    errors_made: Counter[str]

    @property
    def net_gain(self) -> int:
        return self.errors_mended.total() - self.errors_made.total()

    @property
    def difference(self) -> float:
        """The share that is right after, less the share that was right before."""
        return self.net_gain / self.items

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
