"""Counts by category, the leaderboard's averages, and 95% intervals."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from tooltune.records import Counts, VerdictKind
from tooltune.scoring import multi_turn
from tooltune.scoring.bfcl import LIVE_AST, NON_LIVE, PYTHON
from tooltune.scoring.items import Verdict
from tooltune.trace import Json

_Z = 1.959964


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
