"""The funnel and the coverage."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tooltune.datagen.synthesis.batch import Batch
from tooltune.datagen.synthesis.plan import Kind, value_feature
from tooltune.datagen.synthesis.toolbox import Toolbox
from tooltune.reporting.tables import show_table

# In the order in which they are checked.
_REASONS = {
    "not_a_message": "no usable message was written",
    "ungrounded_argument": "an argument is not in the user's words",
    "invented_value": "the user says more than was planned",
    "wrong_request": "the user asks for another tool",
    "untrue_answer": "the answer is not true to the results",
    "judged_wrong": "the teacher judges the calls wrong",
    "near_duplicate": "nearly the same as another",
}


def reasons(batch: Batch) -> Counter[str]:
    return Counter(each.fault.reason for each in batch.rejected if each.fault)


def commonest_reason(batch: Batch) -> str:
    if not batch.rejected:
        return "no other conversation could be planned"
    ((reason, count),) = reasons(batch).most_common(1)
    return f"the commonest reason is {reason}: {_REASONS[reason]} ({count} times)"


def show_funnel(batches: Sequence[Batch]) -> None:
    rows = [["planned", "", *(len(each.kept) + len(each.rejected) for each in batches)]]
    rows += [[reason, meaning, *(-reasons(each)[reason] for each in batches)] for reason, meaning in _REASONS.items()]
    rows.append(["kept", "", *(len(each.kept) for each in batches)])
    show_table("Funnel", ["", "rejected because", "traces", "tasks"], rows)


def show_coverage(batch: Batch, toolbox: Toolbox) -> None:
    covered = Counter(feature for written in batch.kept for feature in written.plan.features())
    show_table("Kinds of conversation", ["kind", "traces"], [[kind, covered[kind]] for kind in Kind])
    rows = []
    gaps = []
    for tool in toolbox.tools:
        choices = list(_choices(tool, toolbox))
        optional = [each.full_name for each in toolbox.arguments[tool] if not each.is_required]
        counts = [
            f"{sum(each in covered for each in listed)} of {len(listed)}" if listed else ""
            for listed in (choices, optional)
        ]
        rows.append([tool, covered[tool], *counts, "real" if tool in toolbox.runnable else "simulated"])
        gaps += [each for each in choices + optional if each not in covered] if covered[tool] else [tool]
    show_table("Coverage", ["tool", "calls", "enum values", "optional arguments", "results"], rows)
    if gaps:
        more = f", and {len(gaps) - 20} more" if len(gaps) > 20 else ""
        print(f"Not covered: {', '.join(gaps[:20])}{more}.")


def _choices(tool: str, toolbox: Toolbox) -> Iterator[str]:
    for argument in toolbox.arguments[tool]:
        yield from (value_feature(tool, argument.name, each) for each in argument.choices if not isinstance(each, bool))
