"""`generate` with a small teacher, whose faults are those seen in SmolLM3-3B."""

import re

import pytest

from tests import tiny
from tests.datagen.test_generate import calls_in, generate, names_in, of_kind, said_in  # noqa: F401
from tests.standins import completion
from tests.teacher import Teacher
from tooltune.datagen.synthesis.scenarios import Kind


@pytest.fixture
def small(generate):  # noqa: F811
    """It calls only from a menu, and passes every request but the known wrong ones. Gives the traces and rejects."""

    def run(alter=lambda job, reply, case: reply, flags=()):
        def weakly(job, reply, body):
            fixed = {"assistant": "That is done.", "judge_answer": {"reason": "", "true": True}}
            return fixed.get(job) or alter(job, reply, body["messages"][-1]["content"])

        teacher = Teacher(weakly)
        answer = teacher.answer
        teacher.answer = lambda body, headers: completion("No.") if body.get("tools") else answer(body, headers)
        generate("-n", "40", *flags, teacher=teacher)
        return tiny.read("out.jsonl"), tiny.read("out.rejects.jsonl")

    return run


def offered(case):
    return re.search(r"It is one of: (.*)\.$", case)[1].split(", ")


def test_it_cannot_say_that_it_will_act_in_place_of_a_call_and_asks_for_what_was_held_back(small):
    def idle(job, reply, case):
        if job == "menu" and "<" in case and "reply to user" in offered(case):
            return {"action": "reply to user", "text": "Which one?" if "has not given" in case else "I will see to it."}
        return reply

    rows, _ = small(idle)
    assert not of_kind(rows, Kind.REFUSAL)
    assert ["find_gardener", "list_plots"] in map(names_in, of_kind(rows, Kind.CHAIN))
    asked = of_kind(rows, Kind.MISSING)
    assert asked and all(row["messages"][1]["content"] == "Which one?" for row in asked)


def test_a_write_that_the_scenario_does_not_have_is_rejected(small):
    def eager(job, reply, case):
        is_lookup = job == "menu" and reply["action"] == "forecast" and "order_seeds" in offered(case)
        return {"action": "order_seeds", "arguments": {"plant": "kale"}} if is_lookup else reply

    rows, rejects = small(eager)
    assert any("order_seeds was called" in row["detail"] and "<forecast>" in said_in(row) for row in rejects)
    assert not any("forecast" in names_in(row) for row in rows)


def test_a_request_with_a_value_that_no_call_has_is_rejected(small):
    def rambling(job, reply, case):
        is_cancel = job == "user" and "<cancel order>" in reply["message"]
        return reply | {"message": f"{reply['message']} and 7777 too"} if is_cancel else reply

    rows, rejects = small(rambling)
    assert any("gave 7777" in row["detail"] for row in rejects)
    assert not any("cancel_order" in names_in(row) for row in rows)


def test_a_reported_error_is_kept_although_its_judge_would_find_the_request_unmet(small):
    rows, _ = small(
        lambda job, reply, case: reply | {"right": False} if "error" in case and "right" in reply else reply
    )
    assert of_kind(rows, Kind.ERROR)


def test_its_users_get_made_up_texts_and_no_name_of_a_tool(small):
    cases = []
    rows, _ = small(lambda job, reply, case: (job == "user" and cases.append(case)) or reply)
    assert not any("order_seeds" in case or "plant: make" in case for case in cases)
    assert len({call["arguments"].get("plant") for row in rows for call in calls_in(row)}) > 3


def test_it_drafts_in_english_and_translates_for_another_script(small):
    def english(job, reply, case):
        assert "Write in Japanese" not in case
        return reply | {"text": "Here it is."} if job == "menu" and "text" in reply else reply

    rows, _ = small(english, ["--language", "ja"])
    spoken = [each["content"] for row in rows for each in row["messages"] if each["role"] != "tool" and each["content"]]
    assert len(rows) == 40 and all("お願い" in words for words in spoken)
