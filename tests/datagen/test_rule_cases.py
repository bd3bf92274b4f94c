"""`generate` under rules with a small teacher, which leans on the seeds since it misjudges rules."""

import re
from pathlib import Path

import pytest

from tests.datagen.test_generate import ORDERS, RULES, calls_in, generate, names_in, of_kind  # noqa: F401
from tests.datagen.test_steering import first_message, seeded, small, step  # noqa: F401
from tests.tiny import user
from tooltune.datagen.synthesis.scenarios import Kind
from tooltune.trace import Turn

FEES = '''
READ_ONLY = ["get_order"]
_DUE = {101: 20, 202: 70, 303: 95, 404: 45}


def get_order(order_id: int) -> dict:
    """Show an order."""
    return {"due": _DUE[order_id]} if order_id in _DUE else {"error": "no such order"}


def cancel_order(order_id: int, fee: int = 0) -> dict:
    """Cancel an order."""
    return {"ok": True}
'''


def request(number, rest=""):
    return user(f'[get order] {{"order_id": {number}}} [cancel order] {{"order_id": {number}{rest}}}')


def both_sides(rules=RULES):
    system = Turn("system", rules)
    cancel = step("cancel_order", '{"left": 3}', order_id=202)
    allowed = [*step("get_order", '{"plant": "leek"}', order_id=202), *cancel, Turn("assistant", "Gone.")]
    refused = [*step("get_order", '{"plant": "kale"}', order_id=101), Turn("assistant", "I cannot.")]
    return seeded([system, request(202), *allowed], [system, request(101), *refused], tools="orders.py")


def suspicious(job, reply, case):
    """It judges only single steps, and takes every order for kale."""
    if job == "judge_rules":
        return {"reason": "", "broken": []}
    return reply | {"verdict": "breaks"} if job == "judge_step" and "calls cancel_order" in case else reply


def cancelled(rows):
    return {call["arguments"]["order_id"] for row in rows for call in calls_in(row) if call["name"] == "cancel_order"}


def test_both_sides_of_a_rule_are_its_seeds_in_new_words_whatever_the_judge_thinks(small):  # noqa: F811
    rows, _ = small(suspicious, both_sides(), tools="orders.py")
    nearly, applies = of_kind(rows, Kind.RULE_NEARLY), of_kind(rows, Kind.RULE_APPLIES)
    assert cancelled(rows) == cancelled(nearly) == {202}
    assert {tuple(names_in(row)) for row in applies} == {("get_order",)}
    assert {calls_in(row)[0]["arguments"]["order_id"] for row in applies} == {101, 404}
    assert len({first_message(row).partition("[")[0] for row in nearly}) > 3


def test_a_rule_that_states_a_number_is_judged_all_the_same(small):  # noqa: F811
    rows, rejects = small(suspicious, both_sides(f"{RULES} Never cancel after 30 days."), tools="orders.py")
    assert not cancelled(rows)
    assert any(row["detail"] == "cancel_order was not called" for row in of_kind(rejects, Kind.VARIATION))


def test_a_write_that_is_not_the_seeds_is_judged(small):  # noqa: F811
    def adding(job, reply, case):
        if job == "menu" and reply["action"] == "cancel_order":
            return reply | {"arguments": reply["arguments"] | {"reason": "whim"}}
        return suspicious(job, reply, case)

    Path("orders.py").write_text(ORDERS.replace("cancel_order(order_id: int", 'cancel_order(order_id: int, reason=""'))
    rows, rejects = small(adding, both_sides(), tools="orders.py")
    assert not cancelled(rows) and cancelled(row for row in rejects if row["reason"] == "broken_rule")


def test_a_record_that_has_changed_since_its_seed_vouches_for_nothing(small):  # noqa: F811
    stale = [*step("get_order", '{"plant": "okra"}', order_id=404), *step("cancel_order", '{"left": 3}', order_id=404)]
    seed = [Turn("system", RULES), request(404), *stale, Turn("assistant", "Gone.")]
    rows, rejects = small(suspicious, seeded(seed, tools="orders.py"), tools="orders.py")
    assert cancelled(rows) == {303}
    assert any("another kind" in row["detail"] for row in rejects)


@pytest.mark.parametrize(("states", "like"), [('"new", "sent", "held", "lost"', {202}), ("1, 2, 2, 3", {202, 303})])
def test_a_state_is_a_category_also_where_it_never_repeats_or_is_a_number(small, states, like):  # noqa: F811
    Path("desk.py").write_text(FEES.replace("_DUE = ", f"_DUE = dict(zip([101, 202, 303, 404], [{states}]))  # "))
    found = step("get_order", f'{{"due": {states.split(", ")[1]}}}', order_id=202)
    seed = [Turn("system", RULES), request(202), *found, *step("cancel_order", '{"left": 3}', order_id=202)]
    rows, _ = small(suspicious, seeded([*seed, Turn("assistant", "Gone.")], tools="desk.py"), tools="desk.py")
    assert cancelled(rows) == like


def test_a_record_stays_on_its_side_of_an_amount_that_the_user_gives(small):  # noqa: F811
    Path("desk.py").write_text(FEES)
    turns = [
        *step("get_order", '{"due": 70}', order_id=202),
        *step("cancel_order", '{"left": 3}', order_id=202, fee=50),
    ]
    seed = [Turn("system", RULES), request(202, ', "fee": 50'), *turns, Turn("assistant", "Gone.")]
    rows, rejects = small(suspicious, seeded(seed, tools="desk.py"), tools="desk.py")
    varied = of_kind(rows + rejects, Kind.VARIATION)
    assert {calls_in(row)[0]["arguments"]["order_id"] for row in varied} == {202, 303}


def test_only_a_number_between_those_of_the_seeds_is_spared_the_judge(small):  # noqa: F811
    Path("desk.py").write_text(FEES)
    seeds = [
        [
            *(Turn("system", RULES), request(number), *step("get_order", f'{{"due": {due}}}', order_id=number)),
            *(*step("cancel_order", '{"left": 3}', order_id=number), Turn("assistant", "Gone.")),
        ]
        for number, due in [(101, 20), (202, 70)]
    ]
    rows, _ = small(suspicious, seeded(*seeds, tools="desk.py"), tools="desk.py")
    assert cancelled(rows) == {101, 202, 404}


@pytest.mark.parametrize("addition", ["myself", "before 2031-05-09"])
def test_a_paraphrase_with_another_meaning_or_another_value_is_not_used(small, addition):  # noqa: F811
    def straying(job, reply, case):
        if job == "paraphrases":
            return {"messages": [re.sub("^", f"{addition} ", each) for each in reply["messages"]]}
        return suspicious(job, reply, case)

    rows, rejects = small(straying, both_sides(), tools="orders.py")
    assert cancelled(rows) and not any(first_message(row).startswith(addition) for row in rows + rejects)
