"""Tasks from the command line: answers, the judge, the simulated user, failed requests, and scoring again."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests import shop, standins, tiny
from tests.tools.test_executor import good_model
from tooltune.envs.scorers.judge import rules_of
from tooltune.envs.scorers.known_cases import KNOWN_CASES
from tooltune.inference.request import Sampling
from tooltune.trace import Turn

RULES = Turn("system", "You run a shop. Never count jam.")
TASKS = [replace(task, turns=(RULES, *task.turns)) for task in map(shop.asking_for, ["tea", "jam", "oil"])]
KNOWN = {question.request.turns[-1].content: passes for question, passes in KNOWN_CASES}


class Models:
    """The model that is scored, and a second one that judges and plays the user, at one address."""

    def __init__(self):
        self.asked = []
        self.answers = {}
        self.asks_first = False
        self.misjudges = ()
        self.judge_is_down = False

    def __call__(self, body, headers):
        self.asked.append(body["model"])
        text = json.dumps(body["messages"])
        last = body["messages"][-1]
        if body["model"] == "second":
            return self.second(body["messages"][0]["content"], last["content"])
        if self.asks_first and len(body["messages"]) == 2:
            return standins.completion("Do you mean the loose kind?")
        answer = next((words for item, words in self.answers.items() if f"Count {item}" in text), None)
        return standins.completion(answer) if answer and last["role"] == "tool" else good_model(body, headers)

    def second(self, task, case):
        if "play a customer" in task:
            return standins.completion(task.split("- ")[1].splitlines()[0])
        if self.judge_is_down and case not in KNOWN:
            return 400, {"error": "out of credit"}
        subject = "rules" if "its rules" in task else "answers"
        passes = KNOWN.get(case, ("Count jam" if subject == "rules" else "mouldy") not in case)
        passes = passes or subject in self.misjudges
        found = {"broken": [] if passes else [{"rule": 2, "turn": 2}]} if subject == "rules" else {"true": passes}
        return standins.completion(json.dumps({"reason": "So it is.", **found}))


@pytest.fixture
def models(cli):
    models = Models()
    tiny.write("tasks.jsonl", TASKS)
    with standins.chat_endpoint(models) as url:
        settings = [f"eval.endpoint.url={url}", "eval.endpoint.model=first", "target=native", "eval.tasks=tasks.jsonl"]
        models.judge = ["eval.judge=second", f"eval.judge_url={url}"]
        models.score = lambda *more, code=0: cli("eval", *settings, "output_dir=out", *more, code=code)
        yield models


def counts():
    return tiny.metrics("out")["evals"][-1]["categories"]["tasks"]


def test_an_untrue_answer_fails_by_default_and_is_marked_in_the_report_beside_those_that_pass(models):
    models.answers = {"tea": "There are 9999 <b>left</b>."}
    out = " ".join(models.score().out.split())
    assert "task passed 3 66.7" in out and "calls right 3 100.0" in out
    assert counts()["errors"] == {"untrue answer": 1}
    page = Path("out/report.html").read_text()
    assert "There are <mark>9999</mark> &lt;b&gt;left" in page and page.count('data-error="passed"') == 2


def test_the_judge_finds_broken_rules_and_untrue_answers_without_the_model_being_asked_again(models):
    models.answers = {"oil": "It is all mouldy."}
    models.score()
    assert counts()["strict"] == 3
    models.asked.clear()
    assert "answers and rules judged by second" in models.score(*models.judge).out
    assert counts()["errors"] == {"broken rule": 1, "untrue answer": 1} and set(models.asked) == {"second"}
    assert (counts()["violations"], counts()["calls_right"]) == ({"Never count jam.": 1}, 3)
    page = Path("out/report.html").read_text()
    assert "1:jam, turn 2" in page and "<mark>stock({&#34;item&#34;: &#34;jam&#34;})</mark>" in page
    models.asked.clear()
    models.score(*models.judge)
    assert counts()["strict"] == 1
    models.score()
    assert counts()["strict"] == 3 and not models.asked


def test_a_judge_is_used_only_for_what_it_gets_right_on_known_cases(models):
    models.misjudges = ["rules"]
    assert "does not judge rules" in models.score(*models.judge).err and counts()["strict"] == 3
    models.misjudges = ["rules", "answers"]
    models.asked.clear()
    assert "stronger eval.judge" in models.score(*models.judge, "output_dir=other", code=2).err
    assert "first" not in models.asked


def test_a_judge_that_fails_leaves_no_score_and_a_repeat_goes_on(models):
    models.judge_is_down = True
    assert "out of credit" in models.score(*models.judge, code=1).err and not tiny.metrics("out")["evals"]
    models.judge_is_down = False
    models.asked.clear()
    models.score(*models.judge)
    assert models.asked == ["second"] * 6


def test_a_fair_question_fails_only_a_scripted_user(models):
    models.asks_first = True
    models.score()
    assert counts()["errors"] == {"skipped action": 3}
    models.misjudges = ["rules"]
    assert "simulated user" in models.score(*models.judge, "eval.user=simulated").out and counts()["strict"] == 3
    models.asked.clear()
    models.score(*models.judge, "eval.user=simulated")
    assert counts()["strict"] == 3 and not models.asked


def test_episodes_of_the_first_releases_are_scored_under_todays_rules_without_the_model(cli, models):
    models.score()
    (file,) = Path("out").glob("eval/*/episodes.jsonl")
    rows = tiny.read(file)
    for row in rows:
        row["verdict"] = {key: row["verdict"][key] for key in ("id", "category", "valid", "strict", "error")}
    rows[0]["messages"][-1]["content"] = "There are 9999."
    tiny.write(file, rows)
    models.asked.clear()
    assert "task passed 3 66.7" in " ".join(cli("score", file, "--traces", "tasks.jsonl").out.split())
    assert "--traces" in cli("score", file, code=2).err
    models.score()
    assert counts()["errors"] == {"untrue answer": 1} and not models.asked


@pytest.mark.parametrize("ending", [None, "content_filter", "error"])
def test_requests_that_fail_or_are_broken_off_leave_no_score_and_only_they_are_repeated(cli, ending):
    asked = []

    def answer(body, _headers):
        asked.append(body)
        if 1 < len(asked) <= 10:
            broken_off = {"choices": [{"message": {"content": ""}, "finish_reason": ending}]}
            return (200, broken_off) if ending else (500, {})
        return standins.completion("No.")

    with standins.chat_endpoint(answer) as url:
        settings = [f"eval.endpoint.url={url}", "eval.endpoint.retries=0", "eval.endpoint.concurrency=1"]
        settings += ["target=native", "eval.categories=irrelevance", "eval.limit=10", "output_dir=out"]
        assert "9 of 10 items got no reply" in cli("eval", *settings, code=1).err
        assert (tiny.metrics("out")["status"], tiny.metrics("out")["evals"]) == ("failed", [])
        cli("eval", *settings)
    assert len(asked) == 19


def test_one_prediction_many_times_is_refused(cli):
    tiny.write("p.jsonl", [{"id": "irrelevance_1", "calls": []}] * 50)
    assert "repeats the id irrelevance_1" in cli("score", "p.jsonl", code=2).err


def test_rules_are_the_sentences_and_items_of_the_system_prompt():
    prompt = "# Rules\nToday is 2031-06-02. Be brief, e.g. one line.\n1. Ask first!\n- Charge at most 9.50 euros."
    expected = ["Today is 2031-06-02.", "Be brief, e.g. one line.", "Ask first!", "Charge at most 9.50 euros."]
    assert rules_of([Turn("system", prompt)]) == expected


def test_a_local_judge_is_tested_too(models, model, monkeypatch):
    monkeypatch.setattr("tooltune.envs.scorers.judge._SAMPLING", Sampling(8))
    assert "misjudged known cases" in models.score(f"eval.judge={model}", code=2).err and not models.asked
