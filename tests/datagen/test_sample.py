"""`tooltune sample`: successes and pairs from a model's own attempts."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests import shop, tiny
from tests.shop import BUY, Scripted, call, say
from tooltune.data_prep.tool_lists import executor_for
from tooltune.datagen.rejection_sampling import SampledData
from tooltune.envs import bfcl
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.inference.local import LocalPolicy
from tooltune.trace import Reply, Turn

ORDER = call("order", item="tea")
PAY = call("pay", order_id=7)
STOCK = call("stock", item="tea")
RIGHT = [ORDER, PAY, say("Mine."), STOCK, say("Three.")]


def lessons_of(*scripts, task=BUY, executor=None):
    tasks = own_tasks([task], executor and ToolAccess(executor, run_all=True))
    episodes = [next(rollout(Scripted(*script), tasks.tasks, 1, tasks.max_steps)) for script in scripts]
    lessons = SampledData()
    lessons.add(task, [replace(episode, attempt=number) for number, episode in enumerate(episodes)])
    return lessons


def test_a_pair_stands_at_the_first_wrong_step_and_prefers_a_success_with_that_history():
    own_way = [ORDER, call("pay", order_id=7.0), *RIGHT[2:]]
    lessons = lessons_of(own_way, own_way, [ORDER, say("Paid!")], [ORDER, ORDER, PAY, say("Done.")])
    assert [trace.id for trace in lessons.successes] == ["buy/0"]
    assert [pair.rejected.content or pair.rejected.calls for pair in lessons.pairs] == ["Paid!", ORDER.calls]
    for pair in lessons.pairs:
        assert pair.turns[:3] == BUY.turns[:3] and repr(pair.turns[3].calls) == repr(own_way[1].calls)
    assert lessons.chosen_from == {"a success": 2} and lessons.left_out == {"the same as an earlier attempt": 1}


def test_with_no_such_success_the_reference_is_chosen_after_the_models_own_history():
    lessons = lessons_of(RIGHT, [ORDER, PAY, say("Other words."), say("No idea.")], [ORDER, Reply("[{", None)])
    (pair,) = lessons.pairs
    assert pair.turns[5].content == "Other words." and pair.turns[-1] == BUY.turns[7]
    assert lessons.chosen_from == {"the reference": 1} and lessons.left_out == {"format": 1}


def test_the_reference_is_not_chosen_where_real_tools_have_answered_otherwise(tmp_path):
    executor = executor_for([shop.write_files(tmp_path) / "shop_tools.py"], 20)
    lessons = lessons_of([ORDER, say("Paid!")], executor=executor)
    assert not lessons.pairs and lessons.left_out == {"no better step is known": 1}


def test_an_error_that_the_real_tool_would_not_give_is_not_learned():
    lessons = lessons_of([call("stock", item="jam"), *RIGHT], task=replace(BUY, read_only=("stock",)))
    assert not lessons.successes and lessons.left_out == {"a read-only call has no recorded result": 1}


def test_sample_writes_what_train_reads_and_goes_on_with_only_new_attempts(cli, tuned, tmp_path, monkeypatch):
    other_city = tiny.trace([tiny.WEATHER], tiny.user("Oslo and Rome?"), tiny.calls(("weather", {"city": "Bern"})))
    tiny.write(tmp_path / "tasks.jsonl", [*tiny.LESSONS[:2], replace(other_city, id="bern")])
    command = ["sample", tuned, "tasks.jsonl", "-o", "wins.jsonl", "--pairs", "pairs.jsonl", "--temperature", "0.2"]
    first = cli(*command, "--attempts", "2")
    assert "pass@1: 66.7" in first.out and "pass@2: 66.7" in first.out and "Never solved: bern." in first.out
    assert len(tiny.read("wins.jsonl")) == 2
    (pair,) = tiny.read("pairs.jsonl")
    assert [len(pair[side][0]["tool_calls"]) for side in ("chosen", "rejected")] == [1, 2]

    asked = []
    real = LocalPolicy.replies
    monkeypatch.setattr(
        LocalPolicy, "replies", lambda self, requests: asked.append(len(requests)) or real(self, requests)
    )
    cli(*command, "--attempts", "3")
    assert asked[0] == 3
    asked.clear()
    assert cli(*command, "--attempts", "2").out == first.out and not asked
    for method, data in (("sft", "wins.jsonl"), ("dpo", "pairs.jsonl")):
        cli(
            "train",
            f"method={method}",
            f"model.adapter={tuned}",
            f"data.path={data}",
            "eval=none",
            f"output_dir={method}",
        )
        assert Path(method, "adapter").is_dir()


def test_tasks_that_are_also_scored_get_a_warning(cli, quick, lessons):
    cli("train", *quick, f"eval.path={lessons}", "trainer.max_steps=1", "output_dir=run")
    result = cli("sample", "run", lessons, "-o", "out.jsonl", "--attempts", "1", "--max-new-tokens", "4")
    assert "5 of these tasks are also scored in run" in result.err


def test_bfcl_is_refused_by_name_and_by_content(cli, tuned, tmp_path):
    items = bfcl.load(None).items("irrelevance")[10:14]
    copied = [tiny.trace(item.tools, *item.turns, Turn("assistant")) for item in items]
    tiny.write(tmp_path / "mine.jsonl", copied)
    for tasks in ("data/BFCL_v4_simple_python.json", "multi_turn", "mine.jsonl"):
        assert "would spoil its scores" in cli("sample", tuned, tasks, "-o", "out.jsonl", code=2).err


@pytest.mark.parametrize("outputs", [["-o", "tasks.jsonl"], ["-o", "a.jsonl", "--pairs", "a.jsonl"]])
def test_no_file_is_written_over_another(cli, tuned, tmp_path, outputs):
    tiny.write(tmp_path / "tasks.jsonl", tiny.LESSONS)
    assert "a file each" in cli("sample", tuned, "tasks.jsonl", *outputs, code=2).err
