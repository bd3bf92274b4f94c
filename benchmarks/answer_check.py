"""Counts how many labelled answers the default check fails, and with --judge, how many a judge does.

python -m benchmarks.answer_check DATA [--judge MODEL [--judge-url URL]] [--output FILE]

DATA is the folder that holds clinic/ and helpdesk/. The answers are granite-4.0-350m's, and are model-labelled.
A judge reads only those that were kept aside. A local one does not think, which would take hours on a CPU.
"""

import argparse
from collections import Counter
from pathlib import Path

from benchmarks.common import report
from tooltune.config import EndpointConfig, ModelConfig
from tooltune.data_prep.pipeline import tasks_at
from tooltune.envs.scorers.answers import untruth
from tooltune.envs.scorers.judge import PASSED, AnswerQuestion
from tooltune.inference import named_models
from tooltune.inference.request import PolicySource
from tooltune.trace import Json, Trace, Turn
from tooltune.utils.files import read_journal
from tooltune.utils.progress import shown

ANSWERS = Path(__file__).with_name("labelled_answers.jsonl")


def by_rules(row: Json, trace: Trace) -> bool:
    place = row["turn"]
    awaits_reply = place + 1 < len(trace.turns)
    return bool(untruth(row["answer"], trace.turns[:place], trace.tools, trace.turns[place].content, awaits_reply))


def by_judge(rows: list[Json], traces: list[Trace], model: str, url: str | None) -> list[bool]:
    """A reply that cannot be read fails nothing, as in an evaluation."""
    questions = [
        AnswerQuestion((*trace.turns[: row["turn"]], Turn("assistant", row["answer"])))
        for row, trace in zip(rows, traces, strict=True)
    ]
    if url:
        source: PolicySource = named_models.Hosted(EndpointConfig(url, model), ("--judge-url", "--judge"))
    else:
        source = named_models.local(ModelConfig(model), batch_size=32, may_think=False)
    with source.open() as policy:
        coming = policy.replies([question.request for question in questions])
        replies = dict(shown(coming, "Judging", "answers", len(questions)))
    return [not (question.applied(PASSED, replies[index]) or PASSED).strict for index, question in enumerate(questions)]


def counted(rows: list[Json], failed: list[bool]) -> Json:
    counts: dict[str, Counter[str]] = {}
    for row, fails in zip(rows, failed, strict=True):
        counts.setdefault(f"{row['part']}, {row['label']}", Counter()).update(answers=1, failed=fails)
    return {name: dict(each) for name, each in sorted(counts.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--judge")
    parser.add_argument("--judge-url")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    sets = {
        "clinic": tasks_at(str(arguments.data / "clinic/logs.jsonl"), str(arguments.data / "clinic/server.py")),
        "helpdesk": tasks_at(str(arguments.data / "helpdesk/train.jsonl"), None),
    }
    rows = read_journal(ANSWERS)
    traces = [sets[row["set"]][row["trace"]] for row in rows]
    results = {"default check": counted(rows, list(map(by_rules, rows, traces)))}
    if arguments.judge:
        aside = [row for row in rows if row["part"] == "aside" and row["label"] != "unclear"]
        traces = [sets[row["set"]][row["trace"]] for row in aside]
        judged = by_judge(aside, traces, arguments.judge, arguments.judge_url)
        either = [fails or by_rules(row, trace) for fails, row, trace in zip(judged, aside, traces, strict=True)]
        results |= {arguments.judge: counted(aside, judged), "both": counted(aside, either)}
    report(results, arguments.output)


if __name__ == "__main__":
    main()
