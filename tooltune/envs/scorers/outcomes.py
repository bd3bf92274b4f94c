"""What an answer in English says has happened: that something was done, that it failed, or that it needs more."""

import re
from collections.abc import Collection, Iterator

from tooltune.utils.similarity import words

QUESTION_MARKS = ("?", "？", "؟")
_SENTENCE = re.compile(r"(?:[^.!?？؟。\n]|\.(?=\S))+[.!?？؟。]*")
_PARTICIPLE = r"(?P<verb>\w{2,}ed|sent|paid|made|set|reset|put|done|did|sold|bought|taken|took|written|wrote)"
_ENGLISH = re.compile(
    r"\b(the|you|your|it|has|have|been|is|are|and|for|with|this|that|of|will|done|not|can|found|sorry|i am|i'\w+"
    rf"|they|were|from|please|i {_PARTICIPLE})\b"
)
# Some of those are words of these languages too: Dutch, German, Spanish, Danish and Norwegian.
_NOT_ENGLISH = re.compile(r"\b(de|het|een|niet|uw|ist|der|das|nicht|ich|sie|el|la|que|ikke|og|er|din)\b")
# Offers of more help, which ask for nothing and report nothing.
_COURTESY = re.compile(
    r"\b(anything else|something else|feel free|don't hesitate|(further|more|other|additional) (\w+ )?"
    r"(help|assistance|questions?|concerns)|(let me know|reach out|contact us) if|how (can|may) i (help|assist))\b"
)
_REQUEST = re.compile(
    r"\b((please|kindly|you) (\w+ )?(provide|tell|give|share|confirm|specify|send|enter|choose|pick|select|check)"
    r"|let (me|us) know|tell me|i('ll| will|'d| would)? (\w+ )?(need|require)"
    r"|(would|do|if) you('d| would)? (like|want|wish))\b"
)
_FAILURE = re.compile(
    r"\b(can ?not|can't|could ?n[o']t|unable|not able|(wasn't|isn't|won't be) (able|possible)|not possible|failed|fail"
    r"|unsuccessful|declined|denied|rejected|not (allowed|permitted|found|successful)|no such|an (error|issue|problem)"
    r"|went wrong|(don't|do not|doesn't|does not) (have (the )?(access|ability|capability|tools?)|exist)|found no)\b"
)
_NEGATION = re.compile(r"\b(no|not|never|nothing|none|neither|without|unavailable|cannot)\b|n't\b")
_BAD_NEWS = re.compile(
    r"\b(unfortunately|afraid|invalid|unknown|incorrect|wrong|missing|already|taken|only|outside|error)\b"
)
_TO_CONFIRM = re.compile(r"\bconfirm (that |if |whether )?you('d| (still )?(want|need|would|wish))\b")
_CONDITION = re.compile(r"\b(if|once|when|after|before|until|unless|whether|should|may|might)\b")
_ADVERBS = r"(?:(?:now|just|already|successfully|also|all|gone ahead and) )*"
_DONE = [
    re.compile(rf"\b(?:i|we)(?:'ve| have)? {_ADVERBS}{_PARTICIPLE}\b"),
    re.compile(rf"(?:\bha(?:s|ve)|'s) {_ADVERBS}been {_ADVERBS}{_PARTICIPLE}\b"),
    re.compile(rf"\b(?:successfully|(?:is|are) now) {_PARTICIPLE}\b"),
    re.compile(rf"\b{_PARTICIPLE} successfully\b"),
    re.compile(r"\b(?:i|we) (?:(?:was|were) able|managed) to (?!find|see|get|check|look|locate|retrieve)(?P<verb>\w+)"),
    re.compile(r"^\W*(?:all )?(?P<verb>done)\b|\b(?:was|is) successful\b|\bwent through\b"),
]
_STATE = re.compile(rf"(?:\b(?:is|are|was|were) |^\W*){_PARTICIPLE}\b")
# These change nothing, so saying them claims no action.
_HARMLESS = re.compile(
    "checked|looked|searched|reviewed|noticed|noted|retrieved|located|identified|verified|tried|attempted|received"
    "|encountered|asked|mentioned|provided|listed|need|needed|wanted|designed|trained|programmed|based|calculated"
    "|missed|used|declined|denied|rejected|failed|limited|required|supposed"
)
_STILL_TO_DO = r"\b(?:can|could|will|'ll|shall|need to|needs to|going to)(?: now| be| go ahead and)* "
# Each pair is a state and its opposite.
_OPPOSITES = [
    ("up|online|operational|running|working", "down|offline"),
    ("open|unresolved", "closed|resolved"),
    ("available|free|in stock", "unavailable|sold out|out of stock"),
    ("active|enabled", "inactive|disabled|expired|suspended"),
    ("approved|accepted", "rejected|denied|declined"),
    ("paid", "unpaid|overdue"),
    ("unlocked", "locked"),
]


def sentences(text: str) -> Iterator[tuple[str, str]]:
    """Each sentence as it is written, and in the plain form that the patterns read."""
    for found in _SENTENCE.finditer(text):
        if written := found[0].strip():
            yield written, written.lower().replace("’", "'").replace("*", "")


def is_english(text: str, like: str = "") -> bool:
    """A text with none of the commonest words of any language counts if most of its words are in `like`."""
    english, other = len(_ENGLISH.findall(text.lower())), len(_NOT_ENGLISH.findall(text.lower()))
    if english or other or not like:
        return english > other
    said = [word for word in words(text) if word.isalpha()]
    return is_english(like) and 2 * sum(word in words(like) for word in said) >= len(said) > 1


def asks(text: str) -> bool:
    """Whether it wants a reply. An offer of more help does not."""
    return any(
        not _COURTESY.search(plain) and (plain.endswith(QUESTION_MARKS) or _REQUEST.search(plain))
        for _, plain in sentences(text)
    )


def asks_to_confirm(text: str) -> bool:
    """Whether it asks if the user means their request."""
    return any(_TO_CONFIRM.search(plain) for _, plain in sentences(text))


def statements(text: str) -> Iterator[tuple[str, str]]:
    """The sentences that report something, up to where a condition begins."""
    for written, plain in sentences(text):
        if not plain.endswith(QUESTION_MARKS) and not _COURTESY.search(plain):
            yield written, _CONDITION.split(plain)[0]


def failure_in(text: str) -> str | None:
    """The first sentence that says that something failed or is refused."""
    return next((written for written, plain in statements(text) if _FAILURE.search(plain)), None)


def is_negative(text: str) -> bool:
    """Whether it says, in any way, that something is not as the user hoped."""
    return any(
        _FAILURE.search(plain) or _NEGATION.search(plain) or _BAD_NEWS.search(plain) for _, plain in sentences(text)
    )


def is_negated(plain: str, place: int) -> bool:
    """Whether the clause that leads up to this place says "not"."""
    return bool(_NEGATION.search(re.split(r"[,;:]|\b(?:but|so|and)\b", plain[:place])[-1]))


def actions_claimed(text: str, states_too: bool = False, verbs: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """Each sentence that says that something was done, with its verb.

    "It is booked" may be only a state. Of `verbs`, which are stems, any participle at the end of a clause counts.
    """
    patterns = [*_DONE, _STATE] if states_too else [*_DONE]
    if verbs:
        patterns.append(re.compile(rf"(?<!already )\b(?P<verb>(?:{'|'.join(verbs)})\w*ed)(?=[.,;!]|$)"))
    for written, plain in statements(text):
        for pattern in patterns:
            for found in pattern.finditer(plain):
                verb = found["verb"] or "done"
                is_denied = is_negated(plain, found.start()) or re.match(r" (no|not|nothing)\b", plain[found.end() :])
                if not _HARMLESS.fullmatch(verb) and not is_denied:
                    yield written, verb


def denial_of(verbs: Collection[str], text: str) -> str | None:
    """The first sentence that says that one of these has not happened, or is still to happen. They are stems."""
    for written, plain in statements(text):
        if re.search(r"\bi (still )?need to\b", plain):
            return written
        for found in re.finditer(r"[a-z]+", plain):
            is_to_do = re.search(_STILL_TO_DO + "$", plain[: found.start()][-40:]) and "you " not in plain
            if found[0][:4] in verbs and (is_to_do or is_negated(plain, found.start())):
                return written
    return None


def existence_of(things: set[str], text: str) -> str | None:
    """The first sentence that says that there is one of these."""
    for written, plain in statements(text):
        for found in re.finditer(r"\b(?:have|has|there is|found) an? (?:\w+ )?(?=(\w+))", plain):
            if things & {found[1], found[0].split()[-1]} and not is_negated(plain, found.start()):
                return written
    return None


def opposite_state(text: str, reference: str) -> str | None:
    """A sentence that gives only the opposite of a state that the reference gives, as "down" for "up"."""
    for pair in _OPPOSITES:
        right = {side for _, side in _sides(reference, pair)}
        said = list(_sides(text, pair))
        if len(right) == 1 and said and not right & {side for _, side in said}:
            return said[0][0]
    return None


def _sides(text: str, pair: tuple[str, str]) -> Iterator[tuple[str, bool]]:
    for written, plain in statements(text):
        for found in re.finditer(rf"\b(?:is|are|been|isn't|aren't)(?: \w+){{0,2}}? (?:({pair[0]})|{pair[1]})\b", plain):
            yield written, bool(found[1]) != is_negated(plain, found.end())
