"""Says whether a finding holds, from paired differences in strict score."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tooltune.scoring.stats import paired_difference
from tooltune.study.plan import Finding
from tooltune.trace import Json

HOLDS, FAILS, UNTOLD = "holds", "fails", "cannot be told"
POOLED = "all items"


def judge(finding: Finding, verdicts: Mapping[str, Sequence[Json]]) -> Json:
    """It holds if every 95% interval is above zero, and fails if any is below."""
    others = {row["id"]: row for row in verdicts[finding.than]}
    pairs = [(row, others[row["id"]]) for row in verdicts[finding.better]]
    parts = {name: [pair for pair in pairs if pair[0]["category"] == name] for name in finding.categories}
    compared = {name: _compare(part) for name, part in (parts or {POOLED: pairs}).items()}
    outcomes = {each["verdict"] for each in compared.values()}
    verdict = FAILS if FAILS in outcomes else HOLDS if outcomes == {HOLDS} else UNTOLD
    return {"better": finding.better, "than": finding.than, "verdict": verdict, "comparisons": compared}


def _compare(pairs: Sequence[tuple[Json, Json]]) -> Json:
    gap, low, high = paired_difference([than["strict"] for _, than in pairs], [better["strict"] for better, _ in pairs])
    mended = Counter(than["error"] for better, than in pairs if better["strict"] and not than["strict"])
    made = Counter(better["error"] for better, than in pairs if than["strict"] and not better["strict"])
    return {
        "items": len(pairs),
        "difference": round(gap, 4),
        "interval": [round(low, 4), round(high, 4)],
        "verdict": HOLDS if low > 0 else FAILS if high < 0 else UNTOLD,
        "errors_mended": dict(mended.most_common()),
        "errors_made": dict(made.most_common()),
    }
