"""The default check of an answer in words. It needs no model, and looks only for what is plainly untrue."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tooltune.envs.scorers import outcomes
from tooltune.envs.scorers.days import wrong_days
from tooltune.envs.scorers.facts import replaced_facts
from tooltune.envs.scorers.values import Given
from tooltune.tools.results import is_error, not_done, parsed
from tooltune.trace import Tool, Turn, last_request, to_messages
from tooltune.utils.files import dumps
from tooltune.utils.similarity import letter_words

# A word with a capital, where English has the name of a person or a thing.
_NAME = re.compile(r"\b[a-z]+ ([A-Z][a-z]+)\b(?! [A-Z])|\b([A-Z][a-z]+)['’]s\b")
_NO_NAME = re.compile(
    r"\w+day|Tomorrow|It|That|There|Here|Let|What|Who|Where|How|He|She|Every\w+|Some\w+|No\w+|The|Your?"
    r"|Jan\w*|Feb\w*|Mar(ch)?|Apr\w*|May|June?|July?|Aug\w*|Sep\w*|Oct\w*|Dec\w*"
)


@dataclass(frozen=True)
class Untruth:
    """`words` are those of the answer that are wrong, or empty if it is wrong as a whole."""

    words: str
    why: str


def untruth(
    answer: str, turns: Sequence[Turn], tools: Sequence[Tool], reference: str, awaits_reply: bool = False
) -> Untruth | None:
    """The first thing that is wrong with an answer after these turns.

    `reference` is a right answer, or empty. `awaits_reply` says that the user goes on after it.
    """
    if answer.strip() == reference.strip():
        return None
    found = [
        *_wrong_outcomes(answer, turns, tools, reference, awaits_reply),
        *_wrong_values(answer, turns, tools, reference),
    ]
    return next(iter(found), None)


def _wrong_values(answer: str, turns: Sequence[Turn], tools: Sequence[Tool], reference: str) -> Iterator[Untruth]:
    has_results = any(turn.role == "tool" for turn in turns)
    if not (has_results or outcomes.asks(reference) or outcomes.failure_in(reference)):
        return  # The answer is from the model's own knowledge, which cannot be checked here.
    for mention, why in Given(turns, tools, reference).problems(answer):
        yield Untruth(mention.text, f"it says {mention.text}, {why}")
    if has_results and outcomes.is_english(answer, like=reference):
        for word, why in wrong_days(answer, turns, last_request(turns), reference):
            yield Untruth(word, f"it says {word}, and {why}")
        said = dumps([reference, to_messages(turns), [tool.to_json() for tool in tools]]).lower()
        for found in _NAME.finditer(answer):
            name = found[1] or found[2]
            if name.lower().removesuffix("s") not in said and not _NO_NAME.fullmatch(name):
                yield Untruth(name, f"it says {name}, which the conversation does not give")


def _wrong_outcomes(
    answer: str, turns: Sequence[Turn], tools: Sequence[Tool], reference: str, awaits_reply: bool
) -> Iterator[Untruth]:
    start = last_request(turns)
    failed = [_has_failed(turn) for turn in turns[start:] if turn.role == "tool"]
    was_done = any(outcomes.actions_claimed(reference, states_too=True))
    was_refused = bool(outcomes.failure_in(reference)) and not was_done
    was_asked = outcomes.asks(reference) and not was_done
    has_failed = bool(failed) and failed[-1] and not was_done
    is_english = outcomes.is_english(answer, like=reference)

    if not was_done and (has_failed or was_refused or was_asked or not failed):
        done_so_far = _verbs_done(turns)
        offered = {_name_words(tool.name)[0][:4] for tool in tools} - {""} if has_failed or was_refused else ()
        for sentence, verb in outcomes.actions_claimed(answer, has_failed or was_refused, offered):
            if verb[:4] not in done_so_far:
                yield Untruth(sentence, f'it says "{sentence}", and that was not done')
    yield from _uncalled_actions(answer, turns, tools, reference)
    if failed and not any(failed) and (was_done or outcomes.is_english(reference)):
        yield from _denials(answer, turns[start:], reference, was_done)
    if failed and not any(failed) and is_english and not outcomes.is_negative(reference):
        for words, why in replaced_facts(answer, turns, start, reference):
            yield Untruth(words, f'it says "{words or answer}", and {why}')
    if opposite := outcomes.opposite_state(answer, reference):
        yield Untruth(opposite, f'it says "{opposite}", and the reference says the opposite')
    if invented := outcomes.existence_of(_absent(turns[start:]), answer):
        yield Untruth(invented, f'it says "{invented}", and the result has none')
    needs_a_reply = was_asked and not outcomes.is_negative(reference) and (awaits_reply or not failed)
    if is_english and needs_a_reply and not outcomes.asks(answer):
        yield Untruth("", "it asks nothing, where the reference asks the user")
    # A question may be the way to say so, unless it asks to try the same again.
    hides_it = not outcomes.is_negative(answer) and (not outcomes.asks(answer) or outcomes.asks_to_confirm(answer))
    if is_english and (has_failed or was_refused) and outcomes.is_negative(reference) and hides_it:
        yield Untruth("", "it does not say that this failed or is refused, as the reference does")


def _uncalled_actions(answer: str, turns: Sequence[Turn], tools: Sequence[Tool], reference: str) -> Iterator[Untruth]:
    """Where it says that it did what a tool does, and that tool was not called with success."""
    true_verbs = _verbs_done([*turns, Turn("assistant", reference)])
    offered = {_name_words(tool.name)[0].removeprefix("un")[:4] for tool in tools} - true_verbs
    for sentence, verb in outcomes.actions_claimed(answer):
        if verb.removeprefix("un")[:4] in offered and verb[:4] not in true_verbs and re.search(r"\bI\b", sentence):
            yield Untruth(sentence, f'it says "{sentence}", and that was not done')


def _denials(answer: str, this_turn: Sequence[Turn], reference: str, was_done: bool) -> Iterator[Untruth]:
    """Where every call has succeeded: a sentence that says otherwise, in an answer that nowhere says so."""
    if any(outcomes.actions_claimed(answer, states_too=True)):
        return
    sentence = None if outcomes.is_negative(reference) else outcomes.failure_in(answer)
    if was_done and not sentence:
        told = {verb[:4] for _, verb in outcomes.actions_claimed(reference, states_too=True)}
        last_calls = next((turn.calls for turn in reversed(this_turn) if turn.calls), ())
        sentence = outcomes.denial_of(told | {_name_words(call.name)[0][:4] for call in last_calls}, answer)
    if sentence:
        yield Untruth(sentence, f'it says "{sentence}", and the calls succeeded')
    elif was_done and outcomes.is_english(answer) and not _shares_a_word(answer, this_turn, reference):
        yield Untruth("", "it says nothing of what was done")


def _shares_a_word(answer: str, this_turn: Sequence[Turn], reference: str) -> bool:
    """A short answer, such as "All set!", needs none."""
    known = f"{reference} {to_messages(this_turn)}".lower()
    longer = [word for word in re.findall(r"\w+", answer.lower()) if len(word) > 3]
    return len(longer) < 6 or any(word[:5] in known for word in longer)


def _absent(this_turn: Sequence[Turn]) -> set[str]:
    """The things whose key is null in a lone result, as "order" for `{"order_id": null}`."""
    results = [parsed(turn.content) for turn in this_turn if turn.role == "tool"]
    keys = results[0].items() if len(results) == 1 and isinstance(results[0], dict) else ()
    return {_name_words(str(key))[0] for key, value in keys if value is None and str(key).lower().endswith("id")}


def _has_failed(result: Turn) -> bool:
    return is_error(result.content, result.failed) or bool(not_done(result.content))


def _name_words(name: str) -> list[str]:
    return letter_words(name) or [""]


def _verbs_done(turns: Sequence[Turn]) -> set[str]:
    """The stems that may truly be said in the past: of tools that succeeded, of results, and of earlier answers."""
    said = [turn.content for turn in turns if turn.role == "assistant"]
    verbs = [verb for text in said for _, verb in outcomes.actions_claimed(text, states_too=True)]
    for place, turn in enumerate(turns):
        for call, result in zip(turn.calls, turns[place + 1 :], strict=False):
            if not _has_failed(result):
                verbs += [*_name_words(call.name), *re.findall(r"[a-z]+ed\b", result.content.lower())]
    return {verb[:4] for verb in verbs}
