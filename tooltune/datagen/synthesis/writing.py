"""Has the teacher put a plan into words, one message at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from random import Random

from tooltune.datagen.synthesis import briefs, prompts
from tooltune.datagen.synthesis.checks import Checks, Fault
from tooltune.datagen.synthesis.knowledge import Knowledge
from tooltune.datagen.synthesis.like_seeds import wishes_in
from tooltune.datagen.synthesis.plan import Exchange, Move, Plan
from tooltune.datagen.synthesis.prompts import PROMPTS
from tooltune.datagen.synthesis.teacher import Asking, Question, ask_for_value
from tooltune.datagen.synthesis.text import pattern_of
from tooltune.datagen.synthesis.thoughts import thought_before_answer, thought_before_step
from tooltune.trace import Turn

_ATTEMPTS = 3
_MOST_SEED_EXAMPLES = 6


@dataclass
class Written:
    """With a fault, `turns` end on the message that has it."""

    plan: Plan
    turns: list[Turn] = field(default_factory=list)
    fault: Fault | None = None

    @property
    def text(self) -> str:
        return " ".join(f"{turn.content} {' '.join(map(briefs.arguments_text, turn.calls))}" for turn in self.turns)


class Writer:
    def __init__(self, knowledge: Knowledge, judges: bool) -> None:
        self._known = knowledge
        self._judges = judges
        self._checks = Checks(knowledge, spare_words=100 if judges else 3)
        self._seed_examples = list(self._from_seeds())[:_MOST_SEED_EXAMPLES]

    def write(self, plan: Plan, rng: Random, held_out: bool) -> Asking[Written]:
        written = Written(plan, list(self._known.seeds.system))
        for exchange in plan.exchanges:
            yield from self._exchange(exchange, written, rng, held_out)
            if written.fault:
                return written
        if self._judges and not (yield from self._is_approved(written)):
            written.fault = Fault("judged_wrong", "the teacher finds that the user asks for other calls")
        return written

    def _exchange(self, exchange: Exchange, written: Written, rng: Random, held_out: bool) -> Asking[None]:
        text = exchange.words
        if not text:
            ask = partial(self._for_user, exchange, rng, held_out)
            check = partial(self._checks.of_user, exchange=exchange, earlier=written.text)
            text, written.fault = yield from _attempts(ask, check)
            text = _spelled_as_planned(text, exchange)
            if rng.random() < 0.25:
                text = _with_number_signs(text, exchange)
        written.turns.append(Turn("user", text))
        if written.fault:
            return
        for number, step in enumerate(exchange.steps):
            calls = tuple(action.call for action in step)
            written.turns.append(Turn("assistant", calls=calls, thought=thought_before_step(exchange, number, rng)))
            written.turns += [Turn("tool", action.result, failed=action.failed) for action in step]
        ask = partial(self._for_assistant, exchange, text, rng)
        check = partial(self._checks.of_assistant, exchange=exchange, earlier=written.text)
        text, written.fault = yield from _attempts(ask, check)
        written.turns.append(Turn("assistant", text, thought=thought_before_answer(exchange, rng)))

    def _for_user(self, exchange: Exchange, rng: Random, held_out: bool, attempt: int) -> Question:
        job = PROMPTS[exchange.move]
        styles = list(job["held_out_styles" if held_out else "styles"].values())
        # The first styles are the plainest, and a teacher that has failed is likeliest to manage those.
        style = rng.choice(styles[:2] if attempt else styles)
        system = f"{job['system']} {style['tone']}"
        examples = list(zip(job["briefs"], style["messages"], strict=True))
        is_plain_request = exchange.move is Move.REQUEST and not exchange.missing
        if is_plain_request and self._seed_examples and not held_out and not attempt and rng.random() < 0.25:
            system = job["system"]
            examples = self._seed_examples
        brief = briefs.for_user(exchange)
        limit = 30 + len(brief) // 3
        temperature = 0.4 if attempt else 0.7
        return Question(prompts.few_shot(system, examples, brief), limit, temperature, rng.getrandbits(31))

    def _for_assistant(self, exchange: Exchange, request: str, rng: Random, attempt: int) -> Question:
        if exchange.missing:
            job, brief = "question", briefs.for_question(exchange.wishes[0], exchange.missing)
        elif exchange.actions:
            job = "failure" if exchange.failure else "answer"
            brief = briefs.for_answer(exchange.to_report, self._known.toolbox)
        elif exchange.move is Move.OFF_TOPIC:
            job, brief = "refusal", f"Decline: {request}"
        else:
            job, brief = "chat_reply", request
        temperature = 0.9 if attempt else 0.3
        return Question(prompts.for_job(job, brief), 40 + len(brief) // 8, temperature, rng.getrandbits(31))

    def _is_approved(self, written: Written) -> Asking[bool]:
        lines = []
        for turn in written.turns[len(self._known.seeds.system) :]:
            lines += [f"Call: {call.name}({briefs.arguments_text(call)})" for call in turn.calls]
            lines += [f"{turn.role.capitalize()}: {turn.content[:300]}"] if turn.content else []
        question = prompts.for_verdict(prompts.listing(self._known.toolbox.tools.values()), "\n".join(lines))
        return bool((yield from ask_for_value(question)))

    def _from_seeds(self) -> Iterator[tuple[str, str]]:
        """The seeds' first requests, each with the brief from which it could have been written."""
        for example, *_ in self._known.seeds.conversations:
            if example.actions and not any(action.failed for action in example.actions):
                wishes = wishes_in(example.request, example.actions, self._known)
                yield briefs.for_user(Exchange(Move.REQUEST, wishes)), example.request


def _attempts(ask: Callable[[int], Question], check: Callable[[str], Fault | None]) -> Asking[tuple[str, Fault | None]]:
    """The first message that passes, or else the last with its fault."""
    for attempt in range(_ATTEMPTS):
        text = yield ask(attempt)
        if text.count('"') == 2 and text.startswith('"') and text.endswith('"'):
            text = text[1:-1]
        if (fault := check(text)) is None:
            break
    return text, fault


def _spelled_as_planned(text: str, exchange: Exchange) -> str:
    """A free value must be copied letter for letter. One of a few choices may be in any case, as users write it."""
    for detail in exchange.details:
        for value in detail.spelled_out:
            if isinstance(value, str) and not detail.argument.choices:
                text = pattern_of(value).sub(value.replace("\\", r"\\"), text)
    return text


def _with_number_signs(text: str, exchange: Exchange) -> str:
    """Users often write "#58" for "loan id 58", and teachers hardly ever."""
    for detail in exchange.details:
        if detail.argument.is_identifier and type(detail.words) is int:
            name = rf"((the )?{re.escape(detail.argument.noun)} )?((with )?(id|number) )?"
            text = re.sub(rf"\b{name}(?<!#){pattern_of(detail.words).pattern}", f"#{detail.words}", text, flags=re.I)
    return text


def can_judge() -> Asking[bool]:
    """Whether the teacher tells right calls from wrong ones in a few known cases."""
    for conversation, is_right in PROMPTS["judge"]["trials"]:
        if (yield from ask_for_value(prompts.for_verdict(PROMPTS["judge"]["tools"], conversation))) is not is_right:
            return False
    return True
