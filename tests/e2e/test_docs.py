"""Runs the manual's examples at a tiny size. Of the `bash` blocks, the README's runs and the others are parsed."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

from tests import tiny
from tests.teacher import Teacher
from tooltune.cli import parser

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
    pages = ["docs/data.md", "docs/training.md", "docs/scoring.md", "docs/tasks.md", "docs/continued-training.md"]
    pages += ["docs/shipping.md", "README.md", "docs/tutorial.md"]
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    for _, command, *words in (shlex.split(line, comments=True) for line in lines):
        assert cli(command, *words, *small.get(command, [])).out
    assert len(lines) > 12
    (code,) = blocks("docs/python.md", "python")
    exec(code.replace("runs/first", str(tuned)), {})
    assert capsys.readouterr().out.strip()


def commands(pages):
    """The words after `tooltune` in each line of the `bash` blocks."""
    text = "".join(block for page in pages for block in blocks(page, "bash")).replace("\\\n", " ")
    lines = [shlex.split(line.partition(" > ")[0], comments=True) for line in text.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["tooltune"]]


def test_the_readmes_way_from_tools_to_a_model_runs(cli, model):
    shutil.copytree(ROOT / "examples", "examples")
    generate, train, export = commands(["README.md"])
    with Teacher().serving() as where:
        cli(*generate, *where, "-n", "12")
    cli(*train, f"model.name={model}", "trainer.max_steps=1", "eval.limit=1", "eval.max_new_tokens=4")
    cli(*export[: export.index("--gguf")], "--tolerance", "1")  # The converter does not take the tiny vocabulary.
    assert "12 of the traces are synthetic" in Path("bikes-model/README.md").read_text()


def test_every_other_documented_command_has_flags_and_settings_that_exist(cli):
    found = commands(PAGES)
    for words in found:
        assert parser.parse(words).handler
        has_settings = words[0] in ("train", "eval", "study", "toolformer")
        if has_settings and "-m" not in words and not any(word.endswith(".yaml") for word in words):
            assert "output_dir" in cli(*words, "--cfg", "job").out
    assert len(found) > 30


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
