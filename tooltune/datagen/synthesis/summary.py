"""The funnel and the coverage."""

from collections import Counter
from collections.abc import Sequence

from tooltune.datagen import checks
from tooltune.datagen.synthesis.batch import NEAR_DUPLICATE, Batch
from tooltune.datagen.synthesis.conversation import NO_RESULT, OFF_SCENARIO
from tooltune.datagen.synthesis.scenarios import Kind, features_in, features_of
from tooltune.datagen.synthesis.setting import Setting
from tooltune.reporting.tables import show_table

_REASONS = {
    checks.REFUSED_PROMPT: "the endpoint refused a prompt",
    checks.NOT_A_MESSAGE: "no usable message was written",
    checks.INVALID_CALL: "a call breaks its schema, or is repeated",
    checks.UNGROUNDED: "the conversation does not give an argument",
    NO_RESULT: "a call gave no result",
    checks.UNTRUE_ANSWER: "an answer is not true to the results",
    checks.BROKEN_RULE: "a rule is broken",
    OFF_SCENARIO: "the calls are not the scenario's",
    checks.JUDGED_WRONG: "the teacher finds the request not met",
    NEAR_DUPLICATE: "nearly the same as another",
}
_MOST_GAPS = 20


def reasons(batch: Batch) -> Counter[str]:
    return Counter(each.fault.reason for each in batch.played if each.fault)


def commonest_reason(batch: Batch) -> str:
    ((reason, count),) = reasons(batch).most_common(1)
    return f"the commonest reason is {reason}: {_REASONS[reason]} ({count} times)"


def show_funnel(batches: Sequence[Batch]) -> None:
    rows = [["played", "", *(len(each.played) for each in batches)]]
    rows += [[reason, meaning, *(-reasons(each)[reason] for each in batches)] for reason, meaning in _REASONS.items()]
    rows.append(["kept", "", *(len(each.kept) for each in batches)])
    rows.append(["of those, repaired", "", *(sum(written.is_repaired for written in each.kept) for each in batches)])
    show_table("Funnel", ["", "rejected because", "traces", "tasks"], rows)


def show_coverage(batch: Batch, setting: Setting) -> None:
    kinds = Counter(written.kind for written in batch.kept)
    show_table("Kinds of conversation", ["kind", "traces"], [[kind, kinds[kind]] for kind in Kind if kinds[kind]])
    gaps = _show_tools(batch, setting) + _show_rules(batch, setting)
    if gaps:
        more = f", and {len(gaps) - _MOST_GAPS} more" if len(gaps) > _MOST_GAPS else ""
        print(f"Not covered: {', '.join(gaps[:_MOST_GAPS])}{more}.")


def _show_tools(batch: Batch, setting: Setting) -> list[str]:
    """Gives what is not covered."""
    calls = [call for written in batch.kept for turn in written.turns for call in turn.calls]
    covered = Counter(feature for call in calls for feature in features_in(call))
    rows, gaps = [], []
    for tool in setting.tools:
        features = features_of(tool)
        choices = [name for name, (_, value) in features.items() if value is not None]
        optional = [name for name in features if name not in choices]
        counts = [f"{len(covered.keys() & each)} of {len(each)}" if each else "" for each in (choices, optional)]
        results = "real" if tool.name in setting.toolbox.runnable else "simulated"
        rows.append([tool.name, covered[tool.name], *counts, "none" if setting.seeds.only_calls else results])
        gaps += [name for name in features if name not in covered] if covered[tool.name] else [tool.name]
    show_table("Coverage", ["tool", "calls", "enum values", "optional arguments", "results"], rows)
    return gaps


def _show_rules(batch: Batch, setting: Setting) -> list[str]:
    """Gives what is not covered."""
    sides = (Kind.RULE_APPLIES, Kind.RULE_NEARLY)
    counts = Counter((written.scenario.rule, written.kind) for written in batch.kept)
    if setting.rules:
        rows = [
            [number, rule.text, *(counts[rule, side] for side in sides)] for number, rule in enumerate(setting.rules, 1)
        ]
        show_table("Traces written for each rule", ["", "rule", "applies", "nearly applies"], rows)
    return [
        f"a side of rule {number}"
        for number, rule in enumerate(setting.rules, 1)
        if not all(counts[rule, side] for side in sides)
    ]
