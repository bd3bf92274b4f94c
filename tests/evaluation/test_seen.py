"""Items that a run was trained on are never passed off as held out."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests import tiny
from tooltune.evaluation import seen


def reworded(trace, form):
    turns = [replace(turn, content=form.format(turn.content)) if turn.role == "user" else turn for turn in trace.turns]
    return replace(trace, turns=tuple(turns))


@pytest.mark.parametrize("is_older_run", [False, True])
def test_a_runs_own_training_file_is_not_headed_held_out(cli, tuned, lessons, is_older_run):
    shutil.copytree(tuned, "run")
    if is_older_run:
        Path("run", seen.FILE).unlink()
    out = cli("eval", "run", f"eval.path={lessons}", "eval.max_new_tokens=4").out
    record = tiny.metrics("run")["evals"][-1]
    assert "all seen in training" in out and "held-out" not in out
    assert record["seen"] == record["categories"]["own"] and "unseen" not in record


def test_requests_with_a_courtesy_added_are_scored_apart_in_the_table_record_report_and_card(cli, tuned):
    shutil.copytree(tuned, "run")
    first, second = tiny.LESSONS[:2]
    tiny.write(
        "tasks.jsonl", [reworded(first, "{}, thanks"), reworded(second, "Hi! {}"), reworded(first, "{} On Sunday?")]
    )
    out = cli("eval", "run", "eval.tasks=tasks.jsonl", "eval.max_new_tokens=4").out
    record = tiny.metrics("run")["evals"][-1]
    assert (record["seen"]["total"], record["unseen"]["total"]) == (2, 1)
    cli("export", "run", "-o", "out")
    for text in (out, Path("run/report.html").read_text(), Path("out/README.md").read_text()):
        assert "own tasks, some seen in training" in text and "not seen" in text
