"""Says whether a finding holds, from paired differences in strict score."""

from collections.abc import Mapping, Sequence

from tooltune.envs.verdicts import Verdict
from tooltune.evaluation.stats import ALL_ITEMS, Comparison, compare
from tooltune.study.plan import Finding
from tooltune.trace import Json

HOLDS = "holds"
FAILS = "fails"
UNTOLD = "cannot be told"


def judge(finding: Finding, verdicts: Mapping[str, Sequence[Verdict]]) -> Json:
    """The finding's entry in study.json. It holds if every 95% interval is above zero, and fails if any is below."""
    compared = compare(before=verdicts[finding.than], after=verdicts[finding.better])
    claimed = {name: compared[name] for name in finding.categories or [ALL_ITEMS]}
    verdict = _overall({_outcome(comparison) for comparison in claimed.values()})
    comparisons = {name: _to_json(comparison) for name, comparison in claimed.items()}
    return {"better": finding.better, "than": finding.than, "verdict": verdict, "comparisons": comparisons}


def _overall(outcomes: set[str]) -> str:
    if FAILS in outcomes:
        return FAILS
    return HOLDS if outcomes == {HOLDS} else UNTOLD


def _outcome(comparison: Comparison) -> str:
    low, high = comparison.interval
    if low > 0:
        return HOLDS
    return FAILS if high < 0 else UNTOLD


def _to_json(comparison: Comparison) -> Json:
    return {
        "items": comparison.items,
        "difference": round(comparison.difference, 4),
        "interval": [round(end, 4) for end in comparison.interval],
        "verdict": _outcome(comparison),
        "errors_mended": dict(comparison.errors_mended.most_common()),
        "errors_made": dict(comparison.errors_made.most_common()),
    }
