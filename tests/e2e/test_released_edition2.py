"""Runs, episodes and journals that the second release stored still open, score and resume.

`fixtures/v1-edition2` never changes. These tests use only the command line.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.e2e.test_released import FROZEN as FIRST_RELEASE
from tests.e2e.test_released import assert_holds
from tests.teacher import Teacher

FROZEN = Path(__file__).parents[1] / "fixtures/v1-edition2"
TASKS = ["eval.tasks=lessons.jsonl", "eval.path=lessons.jsonl", "eval.max_new_tokens=80"]


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIRST_RELEASE / "model", tmp_path / "model")
    for name in ("lessons.jsonl", "traces.jsonl"):
        shutil.copy(FIRST_RELEASE / name, tmp_path)


def saved(run, name):
    return {file.parent.name: tiny.read(file) for file in Path(run).glob(f"eval/*/{name}.jsonl")}


def marked(journal):
    """Its rows, after adding to the first a thought that the model would not write again."""
    rows = tiny.read(journal)
    next(message for message in rows[0]["messages"] if message["role"] == "assistant")["reasoning_content"] = "Saved."
    tiny.write(journal, rows)
    return rows


@pytest.mark.parametrize("source", ["finished", "native"])
def test_an_adapter_gives_the_same_replies_under_the_same_names(cli, source):
    cli("eval", source, *TASKS, "output_dir=again")
    for name in ("predictions", "episodes"):
        assert_holds(saved("again", name), saved(f"scores/{source}", name))


def test_saved_episodes_are_scored_without_playing_them_again(cli):
    (journal,) = Path("scores/finished").glob("eval/*/episodes.jsonl")
    rows = marked(journal)
    cli("eval", "finished", *TASKS, "output_dir=scores/finished")
    assert_holds(saved("scores/finished", "episodes"), {journal.parent.name: rows})


def test_a_finished_run_loses_nothing_when_it_is_opened_again(cli):
    cli("train", "resume=finished")
    assert_holds(tiny.metrics("finished"), tiny.metrics(FROZEN / "finished"))
    assert_holds(saved("finished", "episodes"), saved(FROZEN / "finished", "episodes"))
    cli("report", "finished", "stopped", "scores/native", "-o", "report.html")
    assert "own tasks" in Path("report.html").read_text()


def test_a_stopped_run_resumes_to_the_adapter_of_an_unbroken_one(cli):
    cli("train", "resume=stopped")
    assert tiny.metrics("stopped")["status"] == "finished"
    unbroken, resumed = load_file("stopped.unbroken.safetensors"), tiny.weights("stopped")
    assert resumed.keys() == unbroken.keys()
    for name, weight in unbroken.items():  # Rounding differs from one processor to the next.
        assert torch.dist(resumed[name], weight) < 1e-2 * weight.norm()


def test_a_stopped_sample_keeps_its_attempts_and_makes_the_rest(cli):
    (journal,) = Path("sampled.episodes").iterdir()
    earlier = marked(journal)
    settings = ["--attempts", "2", "--temperature", "0.2", "--max-new-tokens", "80"]
    cli("sample", "finished", "lessons.jsonl", *settings, "-o", "sampled.jsonl")
    assert list(journal.parent.glob("*.jsonl")) == [journal]
    now = {(row["id"], row["attempt"]): row for row in tiny.read(journal)}
    assert len(now) == 10
    assert_holds(now, {(row["id"], row["attempt"]): row for row in earlier})


def test_a_teachers_journal_and_its_traces_are_kept_whole(cli):
    stored = tiny.read("generated.journal")
    with Teacher().serving() as flags:
        command = ["generate", "garden.py", "-n", "6", "--tasks", "1", *flags, "-o", "generated.jsonl"]
        shutil.copy("generated.unbroken.jsonl", "generated.jsonl")
        assert "did not write it" in cli(*command, code=2).err
        assert "Read 6 records and kept 6" in cli("inspect", "generated.jsonl", "--model", "model").out
        assert "kept, but not used" in cli(*command, "--force").err
    assert tiny.read("generated.journal")[: len(stored)] == stored and len(tiny.read("generated.jsonl")) == 6
