"""`sample` and `generate` lose nothing that stands where they write, and keep nothing untrue."""

import shutil
from pathlib import Path

import pytest

from tests import shop, tiny
from tests.datagen.test_sample import RIGHT, lessons_of
from tests.shop import say
from tests.teacher import Teacher
from tooltune.inference.local import LocalPolicy

GARDEN = Path(__file__).parents[1] / "fixtures/v1-edition2/garden.py"


def test_an_untrue_answer_is_no_success_and_makes_a_pair():
    lessons = lessons_of([*RIGHT[:2], say("I paid 900 euros."), *RIGHT[3:]])
    (pair,) = lessons.pairs
    assert not lessons.successes and (pair.turns[-1].content, pair.rejected.content) == ("Bought.", "I paid 900 euros.")


@pytest.fixture
def sample(cli, tuned, monkeypatch, tmp_path):
    shop.write_files(tmp_path)
    script = shop.Scripted(*RIGHT)
    monkeypatch.setattr(LocalPolicy, "replies", lambda _, requests: script.replies(requests))
    tiny.write("tasks.jsonl", [shop.BUY])
    return lambda *more, code=0: cli("sample", tuned, "tasks.jsonl", "--attempts", "1", *more, code=code)


def test_sample_replaces_only_its_own_unchanged_output(sample, lessons):
    before = lessons.read_bytes()
    assert "was trained or scored on" in sample("-o", lessons, code=2).err and lessons.read_bytes() == before
    Path("mine.jsonl").write_text("Mine.\n")
    assert "did not write it" in sample("-o", "out.jsonl", "--pairs", "mine.jsonl", code=2).err
    sample("-o", "mine.jsonl", "--force")
    sample("-o", "mine.jsonl")
    Path("mine.jsonl").write_text("Edited.\n")
    assert "has changed since" in sample("-o", "mine.jsonl", code=2).err
    Path(".mine.jsonl.sha256").unlink()  # As the first releases left it.
    assert "--force" in sample("-o", "mine.jsonl", code=2).err and Path("mine.jsonl").read_text() == "Edited.\n"


def test_sample_runs_tools_that_write_only_with_permission(sample):
    sample("-o", "out.jsonl", "--tools", "shop_tools.py")
    assert len(tiny.read("out.jsonl")) == 1 and not Path("pids").exists()
    sample("-o", "out.jsonl", "--tools", "shop_tools.py", "--run-tools")
    assert Path("pids").exists()


def test_generate_keeps_an_edited_output_and_one_that_a_failed_run_would_shorten(cli):
    shutil.copy(GARDEN, "garden.py")  # It logs its calls beside itself.
    with Teacher().serving() as flags:
        command = ["generate", "garden.py", "-n", "6", "--tasks", "1", *flags, "-o", "out.jsonl"]
        spent = cli(*command).out.rpartition("read ")[2].split()[0].replace(",", "")
        whole = Path("out.jsonl").read_text()
        assert "left as they were" in cli(*command, "--max-tokens", int(spent) * 9 // 10, code=1).out
        assert Path("out.jsonl").read_text() == whole
        Path("out.jsonl").write_text(whole.partition("\n")[2])
        assert "has changed since" in cli(*command, code=2).err and Path("out.jsonl").read_text() != whole
        cli(*command, "--force")
    assert Path("out.jsonl").read_text() == whole
