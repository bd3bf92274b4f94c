"""The retention check and replay. A tiny model cannot call tools, so its replies are scripted."""

import json
import math
from itertools import islice
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from peft import PeftModel

from tests import tiny
from tests.shop import call, say
from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.synth import rehearsal
from tooltune.envs import bfcl
from tooltune.envs.verdicts import Verdict
from tooltune.evaluation import retention
from tooltune.evaluation.conventions import answered_by_a_call
from tooltune.inference.local import LocalPolicy
from tooltune.trace import Call, Reply
from tooltune.training.job import Setup
from tooltune.training.scoring import RunScorer
from tooltune.utils.similarity import words


class Able:
    """Before tuning it knows the easy calls and the rehearsals, but for parallel ones. Afterwards, it may forget."""

    def __init__(self):
        self.forgets = False
        self.forgotten = set()
        self.thought = ""
        self.words = "In my own words."
        self.limits = set()
        self.asked = []
        known = [trace for trace in islice(rehearsal.rehearsals([], 0), 200) if "parallel" not in trace.id]
        self.calls = {trace.query: trace.turns[-1].calls for trace in known}
        self.calls |= {item.question: (Call(**item.expected[0]),) for item in retention.easy_calls().items}

    def replies(self, policy, requests):
        for index, request in enumerate(requests):
            question = request.turns[-1].content
            self.asked.append(question)
            self.limits.add(request.sampling.max_new_tokens)
            if (self.forgets or question in self.forgotten) and isinstance(policy.loaded.model, PeftModel):
                yield index, call("find_user", email="nobody")
            elif question in self.calls and question.startswith(
                ("Which book", "What rhymes", "Where does the name", "Who", "In what year")
            ):
                yield index, call(request.tools[0].name)
            elif self.calls.get(question):
                yield index, Reply("call", self.calls[question], thought=self.thought)
            else:
                yield index, say(self.words)


@pytest.fixture
def able(monkeypatch, tmp_path):
    model = Able()
    monkeypatch.setattr(LocalPolicy, "replies", lambda policy, requests: model.replies(policy, requests))
    monkeypatch.setattr("tooltune.evaluation.reply_cache.cache_dir", lambda: tmp_path / "cache")
    return model


@pytest.fixture
def short(quick, lessons):
    return ["train", *quick, f"eval.tasks={lessons}", "trainer.num_train_epochs=1"]


def test_a_clear_loss_is_told_in_the_last_lines_the_report_and_the_card(cli, short, able):
    able.forgets = True
    result = cli(*short, "data.replay=0", "output_dir=run")
    assert result.err.index("set up to forget") < result.err.index("Step 1 of")
    cli("export", "run", "-o", "out")
    for text in (result.out.splitlines()[-1], Path("run/report.html").read_text(), Path("out/README.md").read_text()):
        assert "irrelevance from 16 to 0 of 16; thanks from 6 to 0 of 6" in text and "data.replay=auto" in text
    metrics = tiny.metrics("run")
    tasks = next(each for each in metrics["evals"] if each["name"] == "tasks-epoch-1")["categories"]["tasks"]
    assert metrics["best"]["score"] == tasks["strict"] / tasks["total"]


def test_a_loss_that_the_sample_leaves_in_doubt_gets_a_second_look(cli, short, able):
    sample, whole = (bfcl.load(None).benchmark("irrelevance", "dev", size).items for size in (16, None))
    lost = [*sample[:2], *[item for item in whole if item not in sample][:6]]
    able.forgotten = {item.question for item in lost}
    for command in ([*short, "data.replay=0", "output_dir=run"], ["train", "resume=run"]):
        assert "irrelevance from 48 to 40 of 48" in cli(*command).out
        checks = [each["categories"] for each in tiny.metrics("run")["evals"] if each["name"].startswith("retention")]
        assert [(each["irrelevance"]["total"], each["parallel"]["total"]) for each in checks] == [(48, 16)] * 2
        assert able.asked.count(lost[0].question) == able.asked.count(lost[-1].question) == 2

    cli(*short, "data.replay=0", "seed=1", "output_dir=again")
    assert able.asked.count(lost[-1].question) == 3


def test_a_category_that_was_scored_whole_gets_no_second_look(cli, short, able):
    able.forgotten = {item.question for item in bfcl.load(None).benchmark("irrelevance", "dev", None).items[:2]}
    assert "second look" not in cli(*short, "data.replay=0", "eval.retention_size=50", "output_dir=run").err
    best = next(each for each in tiny.metrics("run")["evals"] if each["name"] == "retention-best")
    assert best["categories"]["irrelevance"]["strict"] == 46


def _verdicts(category, rights):
    return [
        Verdict(f"{category} {n}", category, right, right, None if right else "x") for n, right in enumerate(rights)
    ]


def test_gains_on_the_probes_do_not_hide_a_loss_on_bfcl():
    before, after = _verdicts("thanks", [False] * 6), _verdicts("thanks", [True] * 6)
    for category in ("simple_python", "parallel", "irrelevance"):
        before += _verdicts(category, [True] * 16)
        after += _verdicts(category, [False] * 2 + [True] * 14)
    [loss] = retention.clear_losses(before, after)
    assert (loss.category, loss.before, loss.after, loss.items) == ("BFCL's items", 48, 42, 48)


def share_found(losses, trials):
    """How often the check reports a loss, where each category has this true one, beside flips by chance each way."""
    rng = Random(0)
    categories = {"simple_python": (80, 0.02), "parallel": (40, 0.04), "irrelevance": (48, 0.06)}
    found = 0
    for _ in range(trials):
        before, after = [], []
        for (category, (size, flips)), loss in zip(categories.items(), losses, strict=True):
            pairs = rng.choices([(1, 0), (0, 1), (1, 1)], [loss + flips, flips, 1 - loss - 2 * flips], k=size)
            before += _verdicts(category, [bool(was) for was, _ in pairs])
            after += _verdicts(category, [bool(now) for _, now in pairs])
        whole = set()
        while True:
            scored = [each for each in after if each.category in whole or int(each.id.split()[1]) < 16]
            if not (doubtful := set(retention.in_doubt(before, scored)) - whole):
                break
            whole |= doubtful
        found += bool(retention.clear_losses(before, scored))
    return found / trials


def test_the_check_mostly_finds_a_loss_of_ten_points_and_seldom_one_that_is_not_there():
    assert share_found([0.1] * 3, trials=300) > 0.75 and share_found([0] * 3, trials=300) < 0.06


@pytest.mark.parametrize(
    ("scores", "harmed", "kept", "passed_over"),
    [
        ([0.5, 0.6, 0.7, 0.9], [3, 4], 2, 4),
        ([0.5, 0.6, 0.9, 0.7], [], 3, None),
        ([0.5, 0.6, 0.7, 0.9], [2, 3, 4], 4, None),
        ([0, 0, 0, 0.9], [4], 4, None),
        ([0.5, 0.6, 0.9, 0.87], [], 4, None),
        ([0.5, 0.6, 0.9, 0.87], [4], 3, 4),
        ([0.5, 0.9, 0.87, 0.6], [], 2, None),
    ],
)
def test_an_epoch_with_a_clear_loss_gives_way_to_a_runner_up(
    cli, short, able, monkeypatch, scores, harmed, kept, passed_over
):
    score_epoch, spec = RunScorer.score_epoch, Setup.spec

    def scored(scorer, model, epoch, update):
        real = score_epoch(scorer, model, epoch, update)
        return SimpleNamespace(score=scores[epoch - 1], standard_error=0.05) if epoch else real

    def loaded(setup, adapter=None):
        able.forgets = bool(adapter) and epoch_in(adapter) in harmed
        return spec(setup, adapter)

    def epoch_in(adapter):
        return json.loads(Path(adapter, "tooltune.json").read_text())["epoch"]

    monkeypatch.setattr(RunScorer, "score_epoch", scored)
    monkeypatch.setattr(Setup, "spec", loaded)
    for command in ([*short, "trainer.num_train_epochs=4", "data.replay=0", "output_dir=run"], ["train", "resume=run"]):
        said = cli(*command).out
        assert epoch_in("run/adapter") == tiny.metrics("run")["best"]["epoch"] == kept
        assert tiny.metrics("run")["score"] == scores[kept - 1]
        assert list(map(epoch_in, Path("run/epochs").glob("*"))) == ([passed_over] if passed_over else [])
        assert ("Tuning did clear harm" in said) == (kept in harmed)
        assert (f"Epoch {passed_over} was the best" in said) == bool(passed_over)


def test_replay_adds_only_checked_replies_and_a_resume_or_a_second_run_asks_for_little(cli, short, able):
    result = cli(*short, "data.replay=0.8", "output_dir=run")
    assert "set up to forget" not in result.err and "no clear loss" in result.out
    rows = tiny.read("run/replay.jsonl")
    assert len(rows) == tiny.metrics("run")["replayed"] == 20
    assert {row["id"].rpartition("-")[2] for row in rows} >= {"single", "no_fit", "no_fit_mended", "missing"}
    assert not any("parallel" in row["id"] for row in rows)
    assert all(row["messages"][-1]["content"] == "In my own words." for row in rows if "no_fit" in row["id"])
    assert tiny.metrics("run")["best"]["step"] == math.ceil((5 + 20) / 4)

    able.asked.clear()
    cli("train", "resume=run")
    assert not able.asked
    cli(*short, "seed=1", "output_dir=again")
    assert able.asked.count("Good morning!") == 1


def test_a_model_that_thinks_first_is_given_room_for_that(cli, short, able, tmp_path):
    able.thought = "Let me see."
    model = tiny.save_model(tmp_path / "model", "qwen3")
    cli(*short, f"model.name={model}", "eval.max_new_tokens=700", "data.replay=0.5", "output_dir=run")
    assert able.limits == {700} and tiny.metrics("run")["replayed"] == 5


def test_a_model_that_cannot_call_tools_gets_no_check_and_no_replay(cli, short):
    result = cli(*short, "data.replay=0.5", "output_dir=run")
    assert "nothing to keep" in result.err and "set up to forget" not in result.err
    metrics = tiny.metrics("run")
    assert metrics["retention"] == {"could_call_tools": False} and not Path("run/eval/retention-base").exists()


@pytest.mark.parametrize(
    "settings, checked",
    [("eval.retention=false", False), ("eval=none", False), ("eval=none eval.retention=true", True)],
)
def test_the_check_follows_eval_unless_it_is_set(cli, short, able, settings, checked):
    cli(*short, *settings.split(), "output_dir=run")
    assert ("Good morning!" in able.asked) == ("retention" in tiny.metrics("run")) == checked


def test_no_rehearsal_is_a_probe_or_a_query_of_bfcl():
    scored = [item.question for item in retention.benchmark(None, tiny.LESSONS, 16).items]
    scored += [query for query in bfcl.queries(None) if len(words(query)) > 2]  # Anyone may say hello.
    rehearsed = [trace.turns[-2].content for trace in islice(rehearsal.rehearsals(tiny.LESSONS, 0), 2000)]
    assert not {tuple(words(text)) for text in scored} & {tuple(words(text)) for text in rehearsed}


@pytest.mark.parametrize("template, target", [("qwen2_5", "native"), (tiny.CHATML, "json")])
def test_the_own_tools_recipe_takes_the_form_of_any_model(cli, lessons, tmp_path, template, target):
    model = tiny.save_model(tmp_path / "model", template)
    settings = [f"model.name={model}", f"data.path={lessons}", "data.validation=0.3", "eval.max_new_tokens=8"]
    cli("train", "own-tools", *settings, "trainer.num_train_epochs=1", "output_dir=run")
    assert json.loads(Path("run/adapter/tooltune.json").read_text())["target"]["name"] == target
    assert tiny.read("run/eval/tasks-epoch-1/episodes.jsonl")[0]["ending"] == "done"
    cli("train", "own-tools", "resume=run")


def test_replay_never_keeps_a_claim_that_something_was_done_without_a_call(cli, short, able):
    able.words = "Done, I did it."
    cli(*short, "data.replay=0.8", "eval.retention=false", "output_dir=run")
    assert tiny.read("run/replay.jsonl") and able.words not in Path("run/replay.jsonl").read_text()


def test_no_probe_or_replayed_example_contradicts_data_that_answers_courtesies_with_a_call(cli, short, able):
    tools = [tiny.WEATHER, tiny.tool("thank_you"), tiny.tool("welcome")]
    said = {"Much obliged": "thank_you", "Hello there": "welcome"}
    tiny.write("own.jsonl", [tiny.trace(tools, tiny.user(text), tiny.calls((name, {}))) for text, name in said.items()])
    cli(*short, "data.path=own.jsonl", "data.replay=0.9", "output_dir=run")
    assert {row["id"].rpartition("-")[2] for row in tiny.read("run/replay.jsonl")} <= {
        "single",
        "no_fit",
        "no_fit_mended",
    }
    checked = next(each for each in tiny.metrics("run")["evals"] if each["name"] == "retention-best")
    assert set(checked["categories"]) == {"simple_python", "parallel", "irrelevance"}


@pytest.mark.parametrize("name, kinds", [("banking", 3), ("gitara", 0), ("massive-iot", 0)])
def test_only_real_data_with_such_tools_loses_its_probes(real_data, name, kinds):
    folder = real_data / "own-tools" / name
    assert len(answered_by_a_call(tasks_at(str(folder / "train.jsonl"), str(folder / "tools.json")))) == kinds
