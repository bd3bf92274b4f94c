"""`tooltune relabel`, with a scripted teacher."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import relabelling
from tests import tiny
from tests.teacher import TOOLS_FILE, Teacher, call
from tests.tiny import calls, user
from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.tool_lists import open_tools
from tooltune.trace import Turn

OK = Turn("tool", '{"ok": true}')
DONE = Turn("assistant", "That is done.")


def cancel(asked, made, name="cancel_order"):
    arguments = {"order_id": made} if name == "cancel_order" else {"plant": str(made)}
    return user(f'<cancel order> {{"order_id": {asked}}}'), calls((name, arguments)), OK


@pytest.fixture
def relabel(cli):
    Path("garden.py").write_text(TOOLS_FILE)

    def run(*logs, teacher=None, flags=(), code=0):
        tiny.write("logs.jsonl", [tiny.trace(open_tools("garden.py").tools, *turns) for turns in logs])
        with (teacher or Teacher()).serving() as where:
            return cli("relabel", "logs.jsonl", "-o", "out.jsonl", *where, *flags, code=code)

    return run


def targets():
    traces = tasks_at("out.jsonl", None)
    steps = [trace.turns[place] for trace in traces for place in trace.targets]
    return [step.calls[0].to_json() if step.calls else step.content for step in steps]


def test_right_steps_are_kept_and_wrong_ones_mended_with_every_step_counted(relabel):
    result = relabel(
        [*cancel(101, 101), DONE],
        [*cancel(202, 666), DONE, *cancel(303, 303), DONE],
        [*cancel(404, 404, "order_seeds"), DONE],
        [*cancel(505, 505), Turn("assistant", "You get 4242 euros back.")],
    )
    assert targets() == [
        *(call("cancel_order", order_id=101), DONE.content),
        *(call("cancel_order", order_id=303), DONE.content, call("cancel_order", order_id=202)),
        call("cancel_order", order_id=404),
        *(call("cancel_order", order_id=505), 'Here it is: {"ok": true}'),
    ]
    assert "Of 10 steps, 5 are kept, 3 mended and 2 dropped" in result.out
    assert [(row["reason"], bool(row["mended"])) for row in tiny.read("out.rejects.jsonl")] == [
        ("ungrounded_argument", True),
        ("after_a_wrong_call", False),
        ("judged_wrong", True),
        ("after_a_wrong_call", False),
        ("untrue_answer", True),
    ]
    assert [row["synthetic"]["teacher"] for row in tiny.read("out.jsonl") if "synthetic" in row] == ["scripted"] * 3
    assert not Path("ran").exists()


@pytest.mark.parametrize("verdict", [{"reason": "The first.", "right": "A"}, "junk"])
def test_a_log_stands_against_a_teacher_that_differs_and_is_not_sure(relabel, verdict):
    def contrary(job, reply, body):
        return verdict if job == "compare" else [call("order_seeds", plant="101")] if job == "assistant" else reply

    assert "2 are kept" in relabel([*cancel(101, 101), DONE], teacher=Teacher(contrary)).out


@pytest.mark.parametrize("judge", ["yes", "no"])
def test_a_value_in_words_that_the_teacher_finds_too_stands_although_the_calls_differ(relabel, judge):
    def wordy(job, reply, body):
        own = [call("cancel_order", order_id=4532, reason="asked")]
        return {"compare": {"reason": "Alike.", "right": "both"}, "assistant": own}.get(job, reply)

    spoken = user("Cancel order forty-five thirty-two.")
    logs = [(spoken, calls(("cancel_order", {"order_id": number}))) for number in (4532, 4523)]
    relabel(*logs, teacher=Teacher(wordy), flags=["--judge", judge])
    assert targets()[0] == call("cancel_order", order_id=4532)
    assert "4532" not in "".join(row["detail"] for row in tiny.read("out.rejects.jsonl"))


def test_the_teacher_is_shown_a_usual_and_sound_log_but_never_the_one_that_it_checks(relabel):
    teacher = Teacher()
    unusual, ungrounded = cancel(4, 4, "order_seeds"), cancel(5, 6)
    relabel(unusual, ungrounded, *(cancel(number, number) for number in (101, 2002, 3003)), teacher=teacher)
    asked = [body["messages"] for body in teacher.bodies if "<cancel order>" in body["messages"][-1]["content"]]
    # The first request for each. A second one has similar logs.
    shown = {case[-1]["content"]: case[0]["content"] for case in asked[::-1] if case[0]["content"].startswith("Use")}
    assert "<cancel order>" not in shown.pop('<cancel order> {"order_id": 101}')
    assert len(shown) == 4 and all(task.count("<cancel order>") == 1 and "101" in task for task in shown.values())


def test_the_benchmark_counts_what_is_found_and_what_is_harmed(relabel, monkeypatch):
    def order(plant):
        return user(f'<order seeds> {{"plant": "{plant}"}}'), calls(("order_seeds", {"plant": plant}))

    def find(number):
        return user(f'<list plots> {{"gardener_id": "G-{number}"}}'), calls(
            ("list_plots", {"gardener_id": f"G-{number}"})
        )

    tools = open_tools("garden.py").tools
    tools += (replace(next(tool for tool in tools if tool.name == "order_seeds"), name="return_seeds"),)
    unasked = (user('<order seeds> {"plant": "okra"}'), calls(("return_seeds", {"plant": "okra"})))
    logs = [*map(order, ["kale", "leek", "pea", "bean"]), *map(find, range(10, 15)), unasked]
    tiny.write("logs.jsonl", [tiny.trace(tools, *turns) for turns in logs])
    with Teacher().serving() as where:
        monkeypatch.setattr("sys.argv", ["relabelling", "logs.jsonl", "--output", "results.json", *where])
        relabelling.main()
    results = json.loads(Path("results.json").read_text())
    assert results["wrong value"] == results["wrong tool"] == {"mended as it was": 1}
    assert results["right"] == {"changed": 1, "kept": 7}


def test_a_repeated_command_asks_nothing_and_no_file_of_the_users_is_replaced(relabel):
    log = [*cancel(101, 101), DONE]
    assert "is spent" in relabel(log, flags=["--max-tokens", "1500"], code=1).err
    relabel(log)
    again = Teacher()
    relabel(log, teacher=again)
    assert not again.bodies
    assert "would replace an input" in relabel(log, flags=["-o", "logs.jsonl", "--force"], code=2).err
    Path("out.jsonl").write_text("mine")
    assert "has changed since" in relabel(log, code=2).err


def weak(step):
    """A teacher that fails the known cases of answers, finds every two steps right, and takes steps as `step` says."""

    def alter(job, reply, body):
        fixed = {"judge_answer": {"reason": "", "true": True}, "compare": {"reason": "Alike.", "right": "both"}}
        return step(reply, body) if job == "assistant" else fixed.get(job, reply)

    return Teacher(alter)


USUAL = [cancel(number, number) for number in (101, 2002, 3003)]


def test_a_wrong_tool_or_value_is_dropped_although_a_weak_judge_finds_both_right(relabel):
    relabel(*USUAL, cancel(404, 404, "order_seeds"), cancel(505, 666), teacher=weak(lambda reply, body: reply))
    assert [(row["reason"], row["mended"]) for row in tiny.read("out.rejects.jsonl")] == [
        ("judged_wrong", None),
        ("ungrounded_argument", None),
    ]


def test_a_step_stands_if_the_teacher_takes_it_after_seeing_similar_logs(relabel):
    def scrap(number):
        return user(f"Scrap purchase {number}."), calls(("cancel_order", {"order_id": number}))

    def learns(reply, body):
        task, case = (body["messages"][place]["content"] for place in (0, -1))
        if "Scrap" not in case:
            return reply
        number = int(case.split()[-1][:-1])
        return [call("cancel_order", order_id=number) if "Scrap" in task else call("forecast", day="friday")]

    short = [
        (user(f"<cancel order> {{}} {number}"), calls(("cancel_order", {"order_id": number}))) for number in (1, 2)
    ]
    relabel(*short, scrap(123456789012), scrap(210987654321), teacher=weak(learns))
    assert not tiny.read("out.rejects.jsonl")


def test_a_weak_teacher_never_mends_a_call_into_words(relabel):
    teacher = weak(lambda reply, body: "All set." if "505" in body["messages"][-1]["content"] else reply)
    relabel(*USUAL, cancel(505, 666), teacher=teacher)
    assert [row["mended"] for row in tiny.read("out.rejects.jsonl")] == [None]


def test_a_text_that_other_logs_copy_must_be_in_the_conversation(relabel):
    def order(asked, made):
        return user(f'<order seeds> {{"plant": "{asked}"}}'), calls(("order_seeds", {"plant": made}))

    right = [order(plant, plant) for plant in ("kale", "leek", "pea", "bean")]
    relabel(*right, order("okra", "kale"), flags=["--judge", "no"])
    [row] = tiny.read("out.rejects.jsonl")
    assert row["reason"] == "ungrounded_argument" and targets()[-1] == call("order_seeds", plant="okra")
