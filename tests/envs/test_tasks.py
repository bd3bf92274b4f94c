"""A trace as a task: what passes, what fails, and as which kind."""

from dataclasses import replace

import pytest

from tests import shop, tiny
from tests.shop import BUY, Scripted, call, say
from tests.tiny import calls, user
from tooltune.data_prep.pipeline import tasks_at
from tooltune.envs.journal import EpisodeJournal
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.errors import UsageError
from tooltune.trace import NO_TOOL_FITS, Call, Reply, Turn

ORDER = call("order", item="tea")
PAY = call("pay", order_id=7)
STOCK = call("stock", item="tea")
DONE = say("Done.")


def play(trace, *replies):
    tasks = own_tasks([trace], None)
    (episode,) = rollout(Scripted(*replies), tasks.tasks, 1, tasks.max_steps)
    return episode


@pytest.mark.parametrize(
    "replies, error",
    [
        ([ORDER, PAY, DONE, STOCK, DONE], None),
        ([call("order", item="tea", count=1), PAY, DONE, STOCK, DONE], None),
        ([Reply("both", ORDER.calls + PAY.calls), DONE, STOCK, DONE], None),
        ([ORDER, say("I have paid for it.")], "skipped action"),
        ([ORDER, PAY, DONE, DONE], "skipped action"),
        ([ORDER, STOCK, PAY, DONE], "extra call"),
        ([ORDER, ORDER, PAY, DONE], "extra call"),
        ([call("order", item="tea", count=2), DONE], "unknown argument"),
        ([call("order", item="coffee"), DONE], "wrong value"),
        ([call("rob"), DONE], "extra call"),
        ([ORDER], "loop"),
        ([ORDER, PAY, say(NO_TOOL_FITS)], "no answer"),
        ([ORDER, Reply("[{", None)], "format"),
        ([ORDER, PAY, replace(DONE, status="cut_off")], "cut off"),
        ([ORDER, Reply("no room", None, status="failed", too_long=True)], "too long"),
    ],
)
def test_a_task_passes_only_with_the_reference_calls_and_an_answer_in_each_turn(replies, error):
    verdict = play(BUY, *replies).verdict
    assert (verdict.error, verdict.strict, verdict.category) == (error, error is None, "tasks")


def test_the_model_sees_its_own_replies_with_recorded_results_and_an_error_for_other_calls():
    episode = play(replace(BUY, read_only=("stock",)), call("stock", item="jam"), ORDER, PAY, say("Mine."), STOCK, DONE)
    assert episode.verdict.strict
    said = [turn.content for turn in episode.trace.turns if turn.content]
    assert said[1].startswith("Error: stock has no result")
    assert said[2:] == ['{"order_id": 7}', '{"paid": true}', "Mine.", "How much is left?", '{"left": 3}', "Done."]


def test_new_read_only_calls_without_end_are_a_loop():
    replies = [call("stock", item=str(number)) for number in range(40)]
    episode = play(replace(BUY, read_only=("stock",)), *replies)
    assert episode.verdict.error == "loop" and len(episode.replies) == 9


def test_an_attempt_that_a_limit_ends_halfway_does_not_pass():
    (episode,) = rollout(Scripted(ORDER), own_tasks([BUY], None).tasks, 1, max_steps=1)
    assert episode.verdict.error == "cut off"


def test_a_free_argument_may_have_any_value_but_must_be_given():
    free = replace(BUY, free_arguments=("order.item",))
    assert play(free, call("order", item="some tea"), PAY, DONE, STOCK, DONE).verdict.strict
    assert play(free, call("order"), DONE).verdict.error == "missing argument"


def test_a_trace_that_ends_on_calls_needs_no_answer_and_steps_of_weight_0_are_history():
    history = [user("Hello."), Turn("assistant", "Hi.", weight=0)]
    episode = play(tiny.trace(shop.TOOLS, *history, user("Tea."), calls(("order", {"item": "tea"}))), ORDER)
    assert episode.verdict.strict and len(episode.replies) == 1 and episode.trace.turns[1] == history[1]


@pytest.mark.parametrize("reference, passes", [("I cannot do that.", True), ("", True), ("Which item?", False)])
def test_no_tool_fits_meets_a_refusal_but_not_a_question(reference, passes):
    assert play(tiny.trace(shop.TOOLS, user("Buy."), Turn("assistant", reference)), say("")).verdict.strict == passes


def test_a_file_of_tasks_keeps_repeated_steps_and_its_rules(tmp_path):
    marked = replace(BUY, free_arguments=("order.item",), read_only=("stock",))
    first, second = tasks_at(str(tiny.write(tmp_path / "tasks.jsonl", [marked, BUY])), None)
    assert (first.free_arguments, first.read_only) == (("order.item",), ("stock",))
    assert second.targets == BUY.targets and not second.read_only
    assert [task.id for task in own_tasks([first, second], None).tasks] == ["0:buy", "1:buy"]


def test_a_rule_that_names_nothing_is_refused():
    with pytest.raises(UsageError, match="names order.itme.*Did you mean order.item"):
        own_tasks([replace(BUY, free_arguments=("order.itme",))], None)


@pytest.mark.parametrize("last", [DONE, Reply("[{", None), Reply("odd", (Call("nothing", {"a": [1.0]}),))])
def test_an_episode_is_read_back_as_it_was_saved(tmp_path, last):
    episode = play(BUY, ORDER, last)
    journal = EpisodeJournal(tmp_path / "episodes.jsonl")
    journal.append([episode])
    assert journal.reopen(own_tasks([BUY], None).tasks) == [replace(episode, replies=())]
