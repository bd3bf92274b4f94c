import json
from pathlib import Path

import pytest
import yaml

from tests import forked
from tooltune.envs.verdicts import Verdict
from tooltune.study.plan import Finding
from tooltune.study.verdicts import judge


def verdicts(**marks):
    """A 1 is right, and any other mark is the kind of error."""
    return [
        Verdict(f"{category}_{number}", category, mark == "1", mark == "1", mark.strip("1") or None)
        for category, text in marks.items()
        for number, mark in enumerate(text)
    ]


@pytest.mark.parametrize(
    ("categories", "verdict"),
    [(["up"], "holds"), (["up", "close"], "cannot be told"), (["up", "down"], "fails"), ([], "cannot be told")],
)
def test_a_finding_needs_every_interval_on_its_side(categories, verdict):
    scored = {
        "new": verdicts(up="1" * 19 + "x", close="11xx", down="y" * 20),
        "old": verdicts(up="v" * 12 + "1" * 8, close="1x1x", down="1" * 12 + "x" * 8)[::-1],
    }
    found = judge(Finding("claim", "new", "old", categories), scored)
    assert found["verdict"] == verdict
    if categories:
        up = found["comparisons"]["up"]
        assert (up["difference"], up["errors_mended"], up["errors_made"]) == (0.55, {"v": 12}, {"x": 1})


@pytest.fixture
def recipe(cli, model, lessons):
    def write(**study):
        settings = {
            "model": {"name": str(model)},
            "data": {"path": str(lessons), "decontaminate": False},
            "trainer": {"max_steps": 3, "per_device_train_batch_size": 2},
            "eval": {"categories": ["simple_python"], "limit": 2, "max_new_tokens": 4},
            "study": {"arms": {"base": {"train": False}, "tuned": {}}} | study,
            "output_dir": "out",
        }
        Path("study.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        return "study.yaml"

    return write


def test_a_study_goes_on_and_refuses_changed_settings(cli, recipe):
    cli("study", recipe(arms={"tuned": {}}))
    kept = {path: path.stat().st_mtime_ns for path in Path("out/tuned").glob("*/adapter_model.safetensors")}
    steps = sorted(Path("out/tuned/checkpoints").iterdir())
    cli("study", recipe(findings={"helps": {"better": "tuned", "than": "base"}}))
    assert kept and kept == {path: path.stat().st_mtime_ns for path in kept}
    assert steps == sorted(Path("out/tuned/checkpoints").iterdir())
    summary = json.loads(Path("out/study.json").read_text())
    assert summary["findings"]["helps"]["comparisons"]["all items"]["items"] == 2
    assert "trainer.learning_rate was" in cli("study", recipe(), "trainer.learning_rate=0.1", code=2).err


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"arms": {}}, "no arms"),
        ({"arms": {"a": {}, "b": {"trainer": {"learning_rat": 1}}}}, "Did you mean learning_rate"),
        ({"arms": {"a": {}, "b": {"add_data": ["lost.jsonl"]}}}, "lost.jsonl does not exist"),
        ({"arms": {"a": {"target": "hybrid"}}}, "In study.arms.a: target is a section"),
        ({"arms": {"a": {"eval": "none"}}}, "In study.arms.a: eval is a section"),
        ({"arms": {"a": {"eval": {"limit": 3}}}}, "the same items"),
        ({"scorings": {"both": {"path": "synth:traces:2"}}}, "one benchmark"),
        (
            {"scorings": {"a": {}, "b": {"limit": 3}}, "findings": {"f": {"better": "tuned/a", "than": "base/b"}}},
            "differ in eval.limit",
        ),
        ({"arms": {"../a": {}}}, "names a folder"),
        ({"scorings": {"free": {"guide": "json"}}}, "Did you mean guided"),
        ({"findings": {"f": {"better": "tune", "than": "base"}}}, "Did you mean tuned"),
        ({"findings": {"f": {"better": "tuned"}}}, "takes better and than"),
        ({"findings": {"f": {"better": "tuned", "than": "base", "categories": "java"}}}, "needs simple_java"),
    ],
)
def test_a_mistake_is_found_before_any_arm_runs(cli, recipe, study, message):
    assert message in cli("study", recipe(**study), code=2).err
    assert not Path("out").exists()


def test_the_format_study_runs_by_overrides(cli, model):
    small = ["trainer.max_steps=1", "eval.limit=1", "eval.max_new_tokens=4", "eval.bfcl_dir=null", "output_dir=out"]
    out = cli("study", "format-study", f"model.name={model}", "data.path=synth:toolbench:6", *small).out
    summary = json.loads(Path("out/study.json").read_text())
    ways = {label: (record["guided"], record["shots"], record["epoch"]) for label, record in summary["scores"].items()}
    assert len(ways) == 10 and ways["few-shot/guided"] == ("json", 2, 0) and ways["hybrid/free"] == ("off", 0, 1)
    runs = {arm: json.loads(Path(f"out/{arm}/metrics.json").read_text()) for arm in ("json", "hybrid", "remedy")}
    assert [run["target"] for run in runs.values()] == ["json", "hybrid", "hybrid"]
    assert runs["json"]["inputs"] == runs["hybrid"]["inputs"] == runs["remedy"]["inputs"][:-1]
    assert list(summary["findings"]["tuning-helps"]["comparisons"])[1] == "simple_java"
    assert out.count("cannot be told.") == len(summary["findings"]) == 7
    assert "remedy" in Path("out/report.html").read_text()
    assert "tooltune study format-study" in cli("train", "format-study", code=2).err


def test_the_study_of_the_defaults_scores_the_job_and_what_was_kept(cli, model, lessons):
    files = [f"data.path={lessons}", f"study.scorings.job.path={lessons}", "data.decontaminate=false"]
    small = ["trainer.max_steps=1", "eval.limit=1", "eval.max_new_tokens=4", "output_dir=out"]
    out = cli("study", "retention-study", f"model.name={model}", *files, *small).out
    summary = json.loads(Path("out/study.json").read_text())
    assert summary["scores"]["default/job"]["benchmark"] == "own traces"
    assert "irrelevance" in summary["scores"]["default/general"]["categories"]
    assert list(summary["findings"]["null-space-keeps-restraint"]["comparisons"]) == ["irrelevance"]
    assert out.count("commonest errors") == 2


def test_two_ranks_run_a_study(recipe):
    forked.run("study", recipe(findings={"helps": {"better": "tuned", "than": "base"}}), cwd=".", ranks=2)
    assert list(json.loads(Path("out/study.json").read_text())["scores"]) == ["base", "tuned"]
