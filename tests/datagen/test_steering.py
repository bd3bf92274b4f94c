"""`generate` with a small teacher, whose faults are those seen in SmolLM3-3B."""

import json
import re
from pathlib import Path

import pytest

from tests import tiny
from tests.datagen.test_generate import RULES, calls_in, generate, names_in, of_kind, order_seeds, said_in  # noqa: F401
from tests.standins import completion
from tests.teacher import Teacher
from tests.tiny import calls, user
from tooltune.data_prep.tool_lists import open_tools
from tooltune.datagen.judging import rule_fault
from tooltune.datagen.synthesis.scenarios import Kind
from tooltune.datagen.synthesis.variations import swapped
from tooltune.trace import Reply, Turn


@pytest.fixture
def small(generate):  # noqa: F811
    """It calls only from a menu, and passes every request but the known wrong ones. Gives the traces and rejects."""

    def run(alter=lambda job, reply, case: reply, flags=(), tools="garden.py"):
        def weakly(job, reply, body):
            fixed = {"assistant": "That is done.", "judge_answer": {"reason": "", "true": True}}
            return fixed.get(job) or alter(job, reply, body["messages"][-1]["content"])

        teacher = Teacher(weakly)
        answer = teacher.answer
        teacher.answer = lambda body, headers: completion("No.") if body.get("tools") else answer(body, headers)
        generate("-n", "40", *flags, teacher=teacher, tools=tools)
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


def seeded(*conversations, tools="garden.py"):
    offered = open_tools(tools).tools
    return ["--seeds", tiny.write("seeds.jsonl", [tiny.trace(offered, *turns) for turns in conversations])]


def step(name, result, **arguments):
    return calls((name, arguments)), Turn("tool", result)


def first_message(row):
    return next(message["content"] for message in row["messages"] if message["role"] == "user")


DONE = Turn("assistant", "Done.")


def test_a_seed_is_replayed_in_its_own_words_with_each_real_value_once(small):
    lookup = step("find_gardener", '{"gardener_id": "G-17"}', email="ada@example.org")
    plots = step("list_plots", '{"plots": ["P17"]}', gardener_id="G-17")
    rows, _ = small(flags=seeded([user('[list plots] {"email": "ada@example.org"}'), *lookup, *plots, DONE]))
    varied = of_kind(rows, Kind.VARIATION)
    assert sorted((first_message(row), calls_in(row)[1]["arguments"]["gardener_id"]) for row in varied) == [
        (f'[list plots] {{"email": "{name}@example.org"}}', own)
        for name, own in [("ada", "G-17"), ("bo", "G-58"), ("cy", "G-93")]
    ]
    assert not of_kind(tiny.read("out.tasks.jsonl"), Kind.VARIATION)


def test_seeds_are_not_replayed_for_another_language(small):
    seed = [user('[forecast] {"day": "friday"}'), *step("forecast", '{"sky": "clear"}', day="friday"), DONE]
    rows, _ = small(flags=[*seeded(seed), "--language", "ja"])
    assert rows and not of_kind(rows, Kind.VARIATION)


def test_under_rules_a_variation_takes_only_records_of_its_seeds_kind(small):
    rules = Turn("system", RULES)
    refused = [rules, user('[cancel order] {"order_id": 101}'), *step("get_order", '{"plant": "kale"}', order_id=101)]
    rows, _ = small(flags=seeded([*refused, Turn("assistant", "I cannot.")], tools="orders.py"), tools="orders.py")
    varied = sorted((*names_in(row), *calls_in(row)[0]["arguments"].values()) for row in of_kind(rows, Kind.VARIATION))
    assert varied == [("get_order", 101), ("get_order", 404)]


def test_a_variation_asks_where_its_seed_does(small):
    def flat(job, reply, case):
        is_first = job == "menu" and case.startswith('User: "about the weather"\n\n')
        return reply | {"text": "Which day?" if "ask the user a question" in case else "Fine."} if is_first else reply

    answer = user('[forecast] {"day": "friday"}'), *step("forecast", '{"sky": "clear"}', day="friday")
    rows, _ = small(flat, seeded([user("about the weather"), Turn("assistant", "For when?"), *answer, DONE]))
    assert {row["messages"][1]["content"] for row in of_kind(rows, Kind.VARIATION)} == {"Which day?"}


def test_a_variation_that_loses_an_argument_of_its_seed_is_rejected(small):
    request = user('a huge [order seeds] {"plant": "kale"}')
    rows, rejects = small(
        flags=seeded([request, *step("order_seeds", '{"order_id": 504}', plant="kale", size="xl"), DONE])
    )
    assert not of_kind(rows, Kind.VARIATION)
    assert {row["detail"] for row in of_kind(rejects, Kind.VARIATION)} == {"the scenario has size=xl, and no call does"}


def test_a_swap_takes_whole_values_and_does_not_swap_what_it_put_in():
    assert (
        swapped("Move 12 to 34, not 123. Tell MILO", {12: 34, 34: 56, "Milo": "Rex"})
        == "Move 34 to 56, not 123. Tell Rex"
    )


def test_requests_come_from_a_list_of_wordings_that_have_the_values_and_mean_the_wish(small):
    wordings = ['sky? [forecast] {"day": "<day>"}', 'I will [forecast] {"day": "<day>"} myself', "[forecast] {} <city>"]

    def listing(job, reply, case):
        return {"messages": wordings} if job == "wordings" and "weather" in case and "<day>" in case else reply

    rows, rejects = small(listing)
    listed = [first_message(row) for row in rows + rejects if "[forecast]" in first_message(row)]
    assert len(listed) == 1 and re.fullmatch(r'sky\? \[forecast\] \{"day": "\w+day"\}', listed[0])


def test_it_is_told_which_value_to_ask_for(small):
    notes = []
    small(lambda job, reply, case: notes.extend(re.findall(r"Ask for the (\w+),", case)) or reply)
    assert notes and set(notes) <= {"email", "gardener_id", "day", "plant", "order_id"}


def test_an_answer_that_quotes_what_nobody_said_is_rejected(small):
    def quoting(job, reply, case):
        if job == "menu" and "text" in reply and "Result" in case:
            return reply | {"text": "See 'The Almanac'." if "<forecast>" in case else "It's what's there."}
        return reply

    rows, rejects = small(quoting)
    assert any("it quotes 'The Almanac'" in row["detail"] for row in rejects)
    assert "Almanac" not in str(rows) and "what's there" in str(rows)


@pytest.mark.parametrize(("case", "verdict", "starts"), [("Yes, do.", "breaks", True), ("Mill Lane", "obeys", False)])
def test_a_judge_of_rules_may_reject_one_right_step_but_pass_no_wrong_one(generate, case, verdict, starts):  # noqa: F811
    def erring(job, reply, body):
        if job == "judge_rules":
            return {"reason": "", "broken": []}
        return (
            reply | {"verdict": verdict} if job == "judge_step" and case in body["messages"][-1]["content"] else reply
        )

    Path("rules.txt").write_text(RULES)
    result = generate("--system", "rules.txt", teacher=Teacher(erring), tools="orders.py", code=0 if starts else 2)
    assert ("one rule and one step at a time" in result.err) == starts


@pytest.mark.parametrize(("forbidden", "passes"), [("what the rule forbids", False), ("cancelling kale", True)])
def test_a_judge_that_only_copies_the_form_has_passed_nothing(forbidden, passes):
    judging = rule_fault("Never cancel kale.", [user("Cancel 101."), calls(("cancel_order", {"order_id": 101}))])
    next(judging)
    form = {"forbidden": forbidden, "facts": "", "comparison": "", "verdict": "obeys"}
    with pytest.raises(StopIteration) as ended:
        judging.send(Reply(json.dumps(form), ()))
    assert (ended.value.value is None) == passes


def test_under_rules_it_cannot_decline_before_its_lookup_and_stopping_short_is_no_refusal(small):
    def lazy(job, reply, case):
        is_cancel = job == "menu" and "<cancel order>" in case
        return (
            {"action": "reply to user", "text": "I cannot."}
            if is_cancel and "reply to user" in offered(case)
            else reply
        )

    rows, rejects = small(lazy, ["--seeds", order_seeds()], tools="orders.py")
    stopped = [row for row in rejects if row["detail"] == "cancel_order was not called"]
    assert stopped and all("get_order" in names_in(row) for row in stopped if row["synthetic"]["kind"] == Kind.ONE_CALL)
    assert not any("error" not in str(row["messages"]) for row in of_kind(rows, Kind.REFUSAL))


def test_under_rules_a_lookup_that_was_just_made_is_off_the_menu(small):
    menus = []

    def watching(job, reply, case):
        if job == "menu" and case.count("<cancel order>") == 1 and re.search(r'"get_order".*\nResult: .*\n\n', case):
            menus.append(offered(case))
        return reply

    small(watching, ["--seeds", order_seeds()], tools="orders.py")
    assert any("cancel_order" in menu for menu in menus)
    assert not any("get_order" in menu for menu in menus)


def test_the_names_in_one_tools_results_lead_to_values_for_another(small):
    def guessing(job, reply, case):
        if job == "guesses" and "find_gardener" in case.splitlines()[0]:
            return {"arguments": [{"email": "bo@example.org" if '"rainy"' in case else "ada@example.org"}]}
        return reply

    rows, _ = small(guessing)
    assert "G-58" in str(rows)
