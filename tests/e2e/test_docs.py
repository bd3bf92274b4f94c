"""Runs the manual's `sh` blocks and its agent example, at a tiny size. `bash` blocks need more than a test has."""

import json
import re
import runpy
import shlex
from pathlib import Path

from tests import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "recipes/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_documented_commands_run(cli, model, tuned, capsys):
    small = {
        "inspect": ["--model", model],
        "train": [f"model.name={model}", "trainer.max_steps=1", "eval.limit=1", "eval.max_new_tokens=4"],
        "sample": ["--attempts", "1", "--max-new-tokens", "4"],
        "export": ["--tolerance", "1"],
        "eval": ["eval.limit=1", "eval.max_new_tokens=4"],
    }
    pages = ["docs/data.md", "docs/training.md", "docs/scoring.md", "docs/tasks.md", "docs/mistakes.md"]
    pages += ["docs/shipping.md", "README.md", "docs/tutorial.md"]
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    for _, command, *words in (shlex.split(line, comments=True) for line in lines):
        assert cli(command, *words, *small.get(command, [])).out
    assert len(lines) > 12
    (code,) = blocks("docs/python.md", "python")
    exec(code.replace("runs/first", str(tuned)), {})
    assert capsys.readouterr().out.strip()


def test_the_architecture_page_follows_a_real_trace(cli, tmp_path):
    (record,) = blocks("docs/architecture.md", "json")
    tiny.write("traces.jsonl", [json.loads(record)])
    base = tiny.save_model(tmp_path / "base", template=None, eos="<|endoftext|>")
    shown = cli("inspect", "traces.jsonl", "--model", base, "--show", "1").out
    assert blocks("docs/architecture.md", "text")[1].strip() in shown


def test_the_example_environment_passes_with_a_model_that_knows_the_sum(tuned):
    (code,) = blocks("docs/architecture.md", "python")
    names = {}
    exec(code.replace("runs/first", str(tuned)), names)
    (episode,) = names["episodes"]
    assert episode.verdict.strict and episode.trace.turns == tiny.LESSONS[0].turns


def test_the_reference_is_what_the_code_gives():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == page, "Run: python docs/make_reference.py"


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
