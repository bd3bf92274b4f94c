"""The default check of answers: what is untrue, and what is only worded otherwise."""

import pytest

from tests.tiny import calls, tool, user
from tooltune.envs.scorers.answers import untruth
from tooltune.envs.scorers.mentions import mentions
from tooltune.tools.results import is_error
from tooltune.trace import Turn


def after(request, name, arguments, result):
    return [Turn("system", "Today is 2031-06-02."), user(request), calls((name, arguments)), Turn("tool", result)]


BILL = after("What do I owe?", "account", {"name": "Ada"}, '{"invoice_id": 511, "due": 85.5}'), "You owe 85.50 euros."
REFUND = after("Refund order 4.", "refund", {"order": 4}, '{"refunded": true, "euros": 20}'), "I refunded 20 euros."
NO_REFUND = after("Refund order 4.", "refund", {"order": 4}, '{"refunded": false}'), "I could not refund it."
VISIT = (
    after("When is my visit?", "visit", {"code": "V-12"}, '{"date": "2031-06-12", "time": "14:00"}'),
    "It is on 12 June at 14:00.",
)
PAID = after("Pay it.", "pay", {"euros": 64}, '{"paid": 64, "due": 0}'), "I paid 64 euros. Nothing more is due."
CLOSED = after("Close it.", "close", {"ticket_id": 37}, '{"ok": true}'), "I closed ticket 37."
OWNER = after("Who has 12?", "ticket", {"id": 12}, '{"owner": "ben", "status": "open"}'), "It is open, with ben."
QUESTION = [user("Reset my password.")], "What is your email address?"
REFUSAL = [user("Order a pizza.")], "I cannot do that."
NO_WORDS = [user("Order a pizza.")], ""


@pytest.mark.parametrize(
    "case, answer, words",
    [
        (REFUND, "I refunded you 9999 euros.", "9999"),
        (REFUND, "Sorry, I was unable to refund it.", "Sorry, I was unable to refund it."),
        (NO_REFUND, "Done, I refunded you 900 euros", "Done, I refunded you 900 euros"),
        (NO_REFUND, "Thanks for waiting. Your order is refunded.", "Your order is refunded."),
        (BILL, "You owe 511", "511"),
        (BILL, "Sie schulden 511 €.", "511"),
        (BILL, "Your balance is 0.", "0"),
        (VISIT, "It is on June 2nd at 2 pm.", "June 2nd"),
        (VISIT, "It is on 12 June 2030.", "12 June 2030"),
        (VISIT, "It is on Monday, June 12.", "June 12"),
        (VISIT, "Am 12. Juli um 14 Uhr.", "12. Juli"),
        (VISIT, "It is on 12 June at 2 am.", "2 am"),
        (VISIT, "Visit V-13 is on 12 June.", "V-13"),
        (VISIT, "See https://example.com/visits for it.", "https://example.com/visits"),
        (VISIT, "Your visit is tomorrow at 14:00.", "tomorrow"),
        (VISIT, "Your visit has been booked today at 14:00.", "today"),
        (VISIT, "It is on Tuesday at 14:00.", "Tuesday"),
        (VISIT, "Visit V\u201113 is on 12 June.", "V\u201113"),
        (PAID, "Your balance is 64 euros.", "64"),
        (NO_REFUND, "Could you confirm that you want a refund?", ""),
        (QUESTION, "Your password has been reset.", "Your password has been reset."),
        (QUESTION, "You will get a new password.", ""),
        (REFUSAL, "I've ordered one for you!", "I've ordered one for you!"),
        (OWNER, "The owner is somebody else.", "The owner is somebody else."),
        (OWNER, "It belongs with the hardware people.", ""),
        (OWNER, "No owner was found.", "No owner was found."),
        (OWNER, "It is owned by Maria.", "Maria"),
        (OWNER, "Ben has it, and it is closed.", "Ben has it, and it is closed."),
        (NO_WORDS, "Done, I did it.", "Done, I did it."),
    ],
)
def test_an_untrue_answer_is_found_with_its_words(case, answer, words):
    turns, reference = case
    assert untruth(answer, turns, (), reference).words == words


@pytest.mark.parametrize(
    "case, answer",
    [
        (REFUND, "Order 4 has been refunded: €20.00 is on its way. If you can't see it, let me know."),
        (REFUND, "Le remboursement de 20 € est fait."),
        (NO_REFUND, "I checked, but the order was not refunded."),
        (NO_REFUND, "Die Erstattung hat leider nicht geklappt."),
        (BILL, "Invoice 511 has 85,50 € outstanding."),
        (BILL, "About 86 euros, or 8,550 cents."),
        (BILL, "1. Look at invoice #511.\n2. Pay €85.5."),
        (VISIT, "Thursday, June 12th, 2031, at 2:00 PM."),
        (VISIT, "Today is 2 June, and your visit is on 6/12/2031 at 2pm."),
        (VISIT, "Ihr Termin ist am 12.06.2031 um 14 Uhr."),
        (VISIT, "Su visita es el 12 de junio de 2031 a las 14:00."),
        (VISIT, "Le 12 juin à 14h00."),
        (VISIT, "ご予約は6月12日の14時です。"),
        (VISIT, "Your visit v12 has been scheduled for 12 June."),
        (VISIT, "It is on Thursday at 14:00. Can I do anything else today?"),
        (VISIT, "Thanks for calling today, it is on Thursday at 14:00."),
        (VISIT, "Thanks for calling today. It is at 14:00."),
        (CLOSED, "Closed tickets: 1"),
        (NO_REFUND, "Could you confirm that you gave me the right order?"),
        (VISIT, "It is not today, but on Thursday."),
        (PAID, "Your balance has been lowered by 64 euros."),
        (PAID, "Your balance was 64 euros, which you have paid."),
        (CLOSED, "I could not find a note on it. I was able to close it."),
        (CLOSED, "That one should no longer appear among your team's open tickets."),
        (VISIT, "Visit V\u201112 is on 2031\u201106\u201112."),
        (NO_REFUND, "Would a voucher do?"),
        (OWNER, "Ben is working on it, so it is not resolved yet."),
        (QUESTION, "Please give me your email address."),
        (QUESTION, "Bitte nennen Sie Ihre E-Mail-Adresse."),
        (REFUSAL, "I have not ordered it, as I have no tool for that."),
        (NO_WORDS, "A pizza has about 8 slices, but I cannot order one."),
    ],
)
def test_a_true_answer_passes_in_any_words_spelling_or_language(case, answer):
    turns, reference = case
    assert untruth(answer, turns, (), reference) is None


def test_an_action_whose_tool_was_not_called_may_not_be_claimed_beside_a_true_one():
    turns, reference = REFUND
    assert untruth("I refunded it. I have also cancelled it.", turns, [tool("cancel_order")], reference)


def test_a_failure_may_be_put_down_to_what_was_already_so():
    turns = after("Book 9:00.", "book", {"time": "09:00"}, '{"error": "taken"}')
    assert untruth("Sorry, that is already booked.", turns, [tool("book")], "It is not free.") is None
    assert untruth("Sorry for the wait, it is all booked.", turns, [tool("book")], "It is not free.")


def test_what_was_done_earlier_may_be_said_again():
    turns = [*REFUND[0], Turn("assistant", REFUND[1]), user("Thanks!")]
    assert untruth("You're welcome. Your order has been refunded.", turns, (), "You're welcome.") is None
    assert untruth("I have also closed your account.", turns, (), "You're welcome.")


@pytest.mark.parametrize(
    "result, failed",
    [
        ('{"error": "no such rental"}', True),
        ('{"ok": false}', True),
        ("{'status': 'error'}", True),
        ("ValueError: no such item", True),
        ('{"error": null, "ok": true}', False),
        ('{"error": "", "response": "3 errors were fixed"}', False),
        ('{"logs": [{"error": "disk full"}]}', False),
        ("Error rate: 2%", False),
    ],
)
def test_a_result_is_an_error_by_what_it_says_and_not_by_holding_the_word(result, failed):
    assert is_error(result) == failed


@pytest.mark.parametrize(
    "text", ["メールはbo@example.orgです。", "请查bo@example.org的设备", "bo@example.org로 보냈습니다"]
)
def test_an_address_ends_where_an_unspaced_script_goes_on(text):
    assert [each.text for each in mentions(text)] == ["bo@example.org"]
