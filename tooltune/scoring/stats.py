"""Counts by category, the leaderboard's averages, and 95% intervals."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from tooltune.scoring.bfcl import LIVE_AST, NON_LIVE, PYTHON
from tooltune.scoring.items import Verdict
from tooltune.trace import Json

_Z = 1.959964


def tally(verdicts: Sequence[Verdict]) -> dict[str, Json]:
    categories: dict[str, Json] = {}
    for category in dict.fromkeys(verdict.category for verdict in verdicts):
        part = [verdict for verdict in verdicts if verdict.category == category]
        categories[category] = {
            "correct": sum(verdict.valid for verdict in part),
            "strict": sum(verdict.strict for verdict in part),
            "total": len(part),
            "errors": dict(Counter(verdict.error for verdict in part if verdict.error).most_common()),
            **{name: round(fmean(verdict.measures[name] for verdict in part), 4) for name in part[0].measures},
        }
    return categories


def error_counts(categories: Mapping[str, Json]) -> Counter[str]:
    return sum((Counter(counts["errors"]) for counts in categories.values()), Counter())


def mean_score(categories: Mapping[str, Json], column: str = "strict") -> float:
    return fmean(counts[column] / counts["total"] for counts in categories.values())


def averages(categories: Mapping[str, Json], column: str) -> dict[str, float]:
    """Each average whose categories were all scored. None is BFCL's "overall", of which single-turn is only 30%."""
    rates = {name: counts[column] / counts["total"] for name, counts in categories.items()}
    means = {
        "simple AST": NON_LIVE[:3],
        "non-live AST": ["simple AST", *PYTHON[1:]],
        "Python mean": PYTHON,
        "irrelevance mean": ["irrelevance", "live_irrelevance"],
    }
    for name, parts in means.items():
        if all(part in rates for part in parts):
            rates[name] = fmean(rates[part] for part in parts)
    if all(part in categories for part in LIVE_AST):
        rates["live AST"] = fmean([rates[part] for part in LIVE_AST], [categories[part]["total"] for part in LIVE_AST])
    return {name: rate for name, rate in rates.items() if name not in categories}


def wilson(correct: int, total: int) -> tuple[float, float]:
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> tuple[float, float, float]:
    """Second minus first on the same items, with Agresti and Min's interval, which holds up on few items."""
    gained = sum(b and not a for a, b in zip(first, second, strict=True))
    lost = sum(a and not b for a, b in zip(first, second, strict=True))
    size = len(first) + 2
    centre = (gained - lost) / size
    half = _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / size) / size
    return (gained - lost) / len(first), max(-1.0, centre - half), min(1.0, centre + half)
