"""Conversations that follow a seed: its user's own words, with other values and their results.

Real users put things in ways that a weak teacher never would, and that it spoils if asked to reword them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.calls import CallPlanner, NoPlan
from tooltune.datagen.synthesis.knowledge import Knowledge
from tooltune.datagen.synthesis.plan import Detail, Exchange, Move, Wish
from tooltune.datagen.synthesis.seeds import SeedTurn
from tooltune.datagen.synthesis.teacher import Asking
from tooltune.datagen.synthesis.text import as_text, fields, mentions, pattern_of, swapped
from tooltune.datagen.synthesis.toolbox import Action


def like_a_seed(calls: CallPlanner) -> Asking[list[Exchange]]:
    seeds = calls.known.seeds.conversations
    number = calls.least_covered(range(len(seeds)), lambda each: f"seed {each}")
    calls.count(f"seed {number}")
    retelling = _Retelling(calls, seeds[number])
    retold = []
    for example in takewhile(lambda each: each.is_whole, seeds[number]):
        retold.append((yield from retelling.turn(example)))
    exchanges: list[Exchange] = []
    for place, example in enumerate(retold):
        # A value is drawn when its call is reached, which may be some turns after the user said it.
        words = swapped(example.request, retelling.swaps)
        wishes = wishes_in(words, example.actions, calls.known)
        if example.actions:
            exchanges.append(Exchange(Move.REQUEST, wishes, example.steps, words=words))
        elif example.answer.endswith("?") and place + 1 < len(retold):
            exchanges.append(_asking(words, retold[place + 1], retelling.swaps, calls.known))
        else:
            break  # What the assistant says here is not known to be right for other values.
    if not any(exchange.actions for exchange in exchanges):
        raise NoPlan("the seed opens with no call")
    return exchanges


def wishes_in(request: str, actions: Sequence[Action], known: Knowledge) -> tuple[Wish, ...]:
    """What a real request asks for, going by the calls that answered it."""
    lookup_tools = {link.source for link in known.links if known.is_lookup(link)}
    wishes: dict[str, Wish] = {}
    details: list[Detail] = []
    lookups: list[str] = []
    for action in actions:
        tool = action.call.name
        for argument in known.toolbox.arguments[tool]:
            value = action.call.arguments.get(argument.name)
            said = [each for each in (value, argument.meanings.get(str(value))) if mentions(request, each)]
            details += [Detail(argument, words) for words in said[:1]]
        if tool in lookup_tools and tool != actions[-1].call.name:
            lookups.append(tool)
            continue
        wish = wishes.get(tool, Wish(known.wordings.goals[tool][0], tool))
        wishes[tool] = replace(wish, details=(*wish.details, *details), lookups=(*wish.lookups, *lookups))
        details = []
        lookups = []
    return tuple(wishes.values())


def _asking(words: str, reply: SeedTurn, swaps: dict[str, Any], known: Knowledge) -> Exchange:
    """A request that lacks what the user gives in the next turn."""
    for wish in wishes_in(swapped(reply.request, swaps), reply.actions, known):
        if wish.details:
            return Exchange(Move.REQUEST, (replace(wish, details=()),), missing=wish.details[0].argument, words=words)
    raise NoPlan("the seed's question is not for an argument")


class _Retelling:
    """Makes a seed's calls again. `swaps` maps the text of each old value to its new one."""

    def __init__(self, calls: CallPlanner, seed: Sequence[SeedTurn]) -> None:
        self.swaps: dict[str, Any] = {}
        self._calls = calls
        self._words = " ".join(example.request for example in seed)
        self._in_results: dict[str, Any] = {}

    def turn(self, example: SeedTurn) -> Asking[SeedTurn]:
        steps = []
        for step in example.steps:
            actions = []
            for action in step:
                actions.append((yield from self._again(action)))
            steps.append(tuple(actions))
        return replace(example, steps=tuple(steps))

    def _again(self, old: Action) -> Asking[Action]:
        tool = old.call.name
        if tool not in self._calls.known.usable or not self._calls.can_follow(tool):
            raise NoPlan(f"{tool} cannot be called here")
        arguments = [each for each in self._calls.known.toolbox.arguments[tool] if each.name in old.call.arguments]
        given = {each.name: self._value(each, old.call.arguments[each.name], old.failed) for each in arguments}
        new = yield from self._calls.act(tool, given, optional=False, may_fail=old.failed)
        if new.failed != old.failed:
            raise NoPlan("the seed's error did not come again")
        results = dict(reversed(fields(new.result)))
        for key, value in fields(old.result):
            self._in_results.setdefault(as_text(value), results.pop(key, None))
        return new

    def _value(self, argument: Argument, old: Any, has_failed: bool) -> Any:
        text = as_text(old)
        if isinstance(old, bool | list | dict) or old is None:
            return old
        if text in self.swaps:
            return self.swaps[text]
        if text in self._in_results:
            if self._in_results[text] is None:
                raise NoPlan("the new result lacks the value that the seed passes on")
            return self.swaps.setdefault(text, self._in_results[text])
        # A value that is said in other words stays, and so does one whose text may also be meant as a plain word.
        if len(pattern_of(old).findall(self._words)) != 1:
            return old
        values = self._calls.known.values
        pool = values.bad[argument] if has_failed else values.good[argument]
        unused = [each for each in pool if each not in self.swaps.values() and not mentions(self._words, each)]
        return self.swaps.setdefault(text, self._calls.rng.choice([old, *unused]))
