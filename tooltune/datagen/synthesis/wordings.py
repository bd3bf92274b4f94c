"""Many wordings of one wish. Asked for one message, a small teacher repeats the tool's description; a list varies."""

from tooltune.datagen.checks import is_said
from tooltune.datagen.synthesis.scenarios import Wish
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.variations import swapped
from tooltune.datagen.teacher import ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import TEXT, YES_OR_NO, list_of, object_of
from tooltune.envs.scorers.mentions import mentions
from tooltune.inference.request import Sampling
from tooltune.utils.files import dumps

_IN_A_LIST = 8
_LIST_TASK = (
    "You make up the many ways in which people ask an assistant for one thing. Give eight short chat messages that all "
    "mean it: terse orders, questions, and statements of the problem. Each has other verbs and nouns than the rest. "
    "Each has every placeholder, and no other value. Reply with JSON, as in these examples from a bank.\n"
    'Wish: "Block a card." Placeholders: <card>\n'
    '{"messages": ["freeze <card>", "I lost card <card>", "Could you stop <card> from being used?", "<card> was '
    'stolen, kill it pls", "Deactivate my card, number <card>.", "Nobody should be able to pay with <card>", "can u '
    'lock <card>", "Card <card> needs to be disabled"]}\n'
    'Wish: "Order a new cheque book." Placeholders: none\n'
    '{"messages": ["I have run out of cheques", "more cheques please", "Can I get another book?", "Need a fresh '
    'cheque book", "Send me cheques", "My last cheque is used up, help", "can u replace my chequebook", "Time to '
    'restock my cheques"]}'
)
_CHECK_TASK = (
    "You check test messages for an assistant. Say whether the user plainly wants the assistant to do the deed now. "
    "Reply with JSON, as in these examples from a bank.\n"
    'Deed: "Block a card." Message: "7731 was stolen, kill it pls" {"wants": true}\n'
    'Deed: "Block a card." Message: "Is 7731 still blocked?" {"wants": false}\n'
    'Deed: "Block a card." Message: "I am blocking 7731 myself." {"wants": false}\n'
    'Deed: "Block a card." Message: "Did someone block 7731?" {"wants": false}\n'
    'Deed: "Get a balance." Message: "Am I overdrawn?" {"wants": true}\n'
    'Deed: "Get a balance." Message: "My balance is too low, fix it!" {"wants": false}\n'
    'Deed: "Pay a bill." Message: "How do I pay a bill?" {"wants": false}\n'
    'Deed: "Pay a bill." Message: "Bill 12 needs settling" {"wants": true}'
)
_PARAPHRASE_TASK = (
    "You make up the paraphrases of a user's chat message. Give eight: terse, casual and polite ones. Each has other "
    "words than the rest, asks just as firmly for the very same thing, and keeps every fact, reason and placeholder. "
    "Add nothing. Reply with JSON, as in this example from a bank.\n"
    'Message: "Block card <card>, it was stolen."\n'
    '{"messages": ["<card> got nicked, freeze it", "Could you stop card <card>? A thief has it.", "stolen card <card>, '
    'kill it pls", "Someone stole <card>, so please deactivate it.", "Can u lock <card>, it was taken from me", "Card '
    '<card> needs disabling after a theft", "Thieves have <card>. Shut it down.", "I was robbed, so suspend <card>"]}'
)
_SAME_TASK = (
    "You check paraphrases of a user's chat message. Say whether the second asks for the same thing as the first, with "
    "the same facts and reasons. Reply with JSON, as in these examples from a bank.\n"
    'First: "Block 7731, it was stolen." Second: "7731 got nicked, freeze it" {"same": true}\n'
    'First: "Block 7731, it was stolen." Second: "Please block 7731." {"same": false}\n'
    'First: "Block 7731." Second: "Is 7731 still blocked?" {"same": false}\n'
    'First: "Pay bill 12" Second: "Could you settle bill 12 for me?" {"same": true}\n'
    'First: "Pay bill 12" Second: "Should I pay bill 12? What do you think?" {"same": false}\n'
    'First: "Stop payment 12" Second: "Could you postpone payment 12?" {"same": false}\n'
    'First: "Pay bill 12" Second: "I have paid bill 12." {"same": false}\n'
    'First: "Pay bill 12" Second: "Pay half of bill 12." {"same": false}'
)


def worded(setting: Setting, wish: Wish) -> Asking[str]:
    """The wish's own wording from a list that others share, or nothing if that one is of no use."""
    page, place = divmod(wish.number, _IN_A_LIST)
    slots = {f"<{name}>": value for name, value in wish.values.items()}
    if wish.is_message:
        task, lines = _PARAPHRASE_TASK, [f"Message: {dumps(wish.deed)}"]
    else:
        task, lines = _LIST_TASK, [f"Wish: {dumps(wish.deed)} Placeholders: {', '.join(slots) or 'none'}"]
    lines += [f"Real users wrote: {dumps(wish.examples)}"] if wish.examples else []
    lines += [f"Write them in {setting.language.drafts}."] if setting.language.drafts else []
    schema = object_of(messages=list_of(TEXT) | {"maxItems": _IN_A_LIST})
    found = yield from ask_for_json(task, "\n".join(lines), schema, Sampling(400, 0.8, seed=page))
    text = found["messages"][place].strip() if found and place < len(found["messages"]) else ""
    most_slots = wish.deed.count("<") if wish.is_message else len(slots)
    if not text or text.count("<") > most_slots or not all(slot in text for slot in slots):
        return ""
    message = swapped(text, slots)
    check = _says_the_same(swapped(wish.deed, slots), message) if wish.is_message else wants(wish.deed, message)
    return message if (yield from check) else ""


def wants(deed: str, message: str) -> Asking[bool]:
    case = f"Deed: {dumps(deed)} Message: {dumps(message)}"
    verdict = yield from ask_for_json(_CHECK_TASK, case, object_of(wants=YES_OR_NO), Sampling(32))
    return bool(verdict and verdict["wants"])


def _says_the_same(first: str, second: str) -> Asking[bool]:
    for text, other in ((first, second), (second, first)):
        if not all(is_said(each.text, other) for each in mentions(text)):
            return False
    case = f"First: {dumps(first)} Second: {dumps(second)}"
    verdict = yield from ask_for_json(_SAME_TASK, case, object_of(same=YES_OR_NO), Sampling(32))
    return bool(verdict and verdict["same"])
