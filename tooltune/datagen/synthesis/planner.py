"""Plans each kind of conversation."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from tooltune.datagen.synthesis.calls import CallPlanner, Errand, NoPlan
from tooltune.datagen.synthesis.like_seeds import like_a_seed
from tooltune.datagen.synthesis.plan import Detail, Exchange, Kind, Move, Plan, Wish
from tooltune.datagen.synthesis.prompts import PROMPTS
from tooltune.datagen.synthesis.teacher import Asking
from tooltune.datagen.synthesis.toolbox import Action

Exchanges = Asking[list[Exchange]]

# For tools of which no real error is known.
PASSING_ERROR = "Error: the service is busy. Try again."


def plan(kind: Kind, calls: CallPlanner) -> Asking[Plan]:
    """Raises `NoPlan`."""
    planners = {
        Kind.ONE_CALL: _one_call,
        Kind.PARALLEL: _parallel,
        Kind.CHAIN: _chain,
        Kind.FOLLOW_UP: _follow_up,
        Kind.MISSING: _missing,
        Kind.ERROR: _error,
        Kind.NO_FIT: _no_fit,
        Kind.SMALL_TALK: _small_talk,
        Kind.LIKE_A_SEED: like_a_seed,
    }
    return Plan(kind, tuple((yield from planners[kind](calls))))


def _request(errand: Errand, move: Move = Move.REQUEST) -> Exchange:
    return Exchange(move, (errand.wish,), tuple((action,) for action in errand.actions))


def _one_call(calls: CallPlanner) -> Exchanges:
    return [_request((yield from calls.direct(calls.any_tool())))]


def _parallel(calls: CallPlanner) -> Exchanges:
    """One tool for two things, or two tools that have nothing to do with each other."""
    first = yield from calls.errand(calls.any_tool())
    tool = first.wish.tool
    varied = next((each for each in first.wish.details if len(calls.known.values.good[each.argument]) > 1), None)
    if varied is None or calls.rng.random() < 0.3:
        others = [each for each in calls.known.usable if each != tool and not calls.known.may_depend(tool, each)]
        second = yield from calls.errand(calls.any_tool(others))
        wishes: tuple[Wish, ...] = (first.wish, second.wish)
    else:
        second = yield from _once_more(calls, first, varied)
        other = next(each for each in second.wish.details if each.argument == varied.argument)
        if other.words == varied.words or isinstance(varied.words, bool | list | dict):
            raise NoPlan("there is no second value to name")
        wishes = (replace(first.wish, details=(*first.wish.details, other)),)
    steps = (tuple(filter(None, step)) for step in zip_longest(first.actions, second.actions))
    return [Exchange(Move.REQUEST, wishes, tuple(steps))]


def _once_more(calls: CallPlanner, errand: Errand, varied: Detail) -> Asking[Errand]:
    """The same calls, with another value for this one argument."""
    done: list[Action] = []
    value = calls.value(varied.argument)
    for action in errand.actions:
        given = dict(action.call.arguments)
        if action.call.name == varied.argument.tool:
            given[varied.argument.name] = value
        for link in calls.lookups_for(action.call.name):
            if done and done[-1].call.name == link.source:
                given[link.argument] = calls.field(link, done[-1])
        done.append((yield from calls.act(action.call.name, given, optional=False)))
    return Errand(replace(errand.wish, details=(calls.detail(varied.argument, value),)), tuple(done))


def _chain(calls: CallPlanner) -> Exchanges:
    links = calls.known.links
    source = calls.least_covered(list(dict.fromkeys(link.source for link in links)), lambda name: f"chain from {name}")
    calls.count(f"chain from {source}")
    link = calls.least_covered([each for each in links if each.source == source], lambda each: each.target)
    if not calls.known.is_lookup(link):
        first = yield from calls.errand(source)
        second = yield from calls.fed(link, first.actions[-1], {}, {})
        wishes = (first.wish, _perhaps_implied(calls, second.wish))
        return [Exchange(Move.REQUEST, wishes, _request(first).steps + _request(second).steps)]
    errand = yield from calls.looked_up(link)
    lookup, action = errand.actions
    others = [each for each in links if each.source == source and each.target != link.target]
    others = [each for each in others if calls.can_follow(each.target)]
    if not others or calls.rng.random() < 0.7:
        return [_request(errand)]
    also = yield from calls.fed(calls.rng.choice(others), lookup, {}, {})
    return [Exchange(Move.REQUEST, (errand.wish, also.wish), ((lookup,), (action, *also.actions)))]


def _perhaps_implied(calls: CallPlanner, wish: Wish) -> Wish:
    """A choice that only one tool has needs no verb: "Order it, by courier" also asks to set how it is sent."""
    has_own_choice = any(calls.known.wordings.belongs_to_one_tool(each.argument) for each in wish.details)
    is_plain = "the first" not in wish.referred.values()
    return replace(wish, is_implied=has_own_choice and is_plain and calls.rng.random() < 0.5)


def _follow_up(calls: CallPlanner) -> Exchanges:
    exchanges = [_request((yield from calls.errand(calls.any_tool())))]
    for _ in range(calls.rng.choice([1, 1, 1, 2])):
        exchanges.append(_request((yield from _going_on(calls, exchanges)), Move.FOLLOW_UP))
    return exchanges


def _going_on(calls: CallPlanner, earlier: Sequence[Exchange]) -> Asking[Errand]:
    """Another tool on the thing just spoken of. Where there is none, a new request."""
    last = earlier[-1].actions[-1]
    used = {action.call.name for exchange in earlier for action in exchange.actions}
    fresh = [tool for tool in calls.known.usable if tool not in used and calls.can_follow(tool)]
    links = {link.target: link for link in calls.known.links if link.source == last.call.name}
    related = [tool for tool in fresh if tool in links or calls.shared(last.call, tool)]
    if not related:
        return (yield from calls.errand(calls.any_tool(fresh or None)))
    tool = calls.any_tool(related)
    if tool in links:
        return (yield from calls.fed(links[tool], last, {}, {}))
    shared = calls.shared(last.call, tool)
    return (yield from calls.direct(tool, shared, dict.fromkeys(shared, "the same")))


def _missing(calls: CallPlanner) -> Exchanges:
    # These are the hardest: what must be asked for is no argument of the tool that is wanted.
    looked_up = [tool for tool in calls.known.usable if calls.lookups_for(tool)]
    errand = yield from calls.errand(calls.any_tool(looked_up if looked_up and calls.rng.random() < 0.4 else None))
    needed = [each for each in errand.wish.details if each.argument.is_required and each.spelled_out]
    needed = [each for each in needed if not calls.known.seeds.users_never_say(each.argument.name)]
    if not needed:
        raise NoPlan("the tool needs nothing that a user could be asked for")
    left_out = calls.rng.choice(needed)
    said = tuple(each for each in errand.wish.details if each != left_out)
    goal = errand.wish.goal
    if (errand.wish.lookups or left_out.argument.is_identifier) and calls.rng.random() < 0.6:
        goal = _as_ones_own(goal)
    asking = Exchange(Move.REQUEST, (replace(errand.wish, goal=goal, details=said),), missing=left_out.argument)
    return [asking, _request(replace(errand, wish=replace(errand.wish, details=(left_out,))), Move.SUPPLY)]


def _as_ones_own(goal: str) -> str:
    """Users most often leave out what they take to be known: who they are, and which thing is theirs."""
    return re.sub(r"\b(an?|the)( \w+['’]s)? ", "my ", goal, count=1)


def _error(calls: CallPlanner) -> Exchanges:
    """A value that the real tool refuses. The assistant says so, and often the user then gives the right one."""
    values = calls.known.values
    picky = {argument.tool for argument, refused in values.bad.items() if refused and values.good[argument]}
    tools = [tool for tool in calls.known.usable if picky & {tool, *(each.source for each in calls.lookups_for(tool))}]
    if not tools:
        return (yield from _passing_error(calls))
    errand = yield from calls.errand(calls.rng.choice(tools))
    first = errand.actions[0].call
    doubtful = [each for each in errand.wish.details if each.argument.tool == first.name and values.bad[each.argument]]
    if not doubtful:
        raise NoPlan("no value of this call can be wrong")
    right = calls.rng.choice(doubtful)
    wrong = Detail(right.argument, calls.rng.choice(values.bad[right.argument]))
    failure = yield from calls.act(
        first.name, first.arguments | {right.argument.name: wrong.words}, False, may_fail=True
    )
    if not failure.failed:
        raise NoPlan("the wrong value worked")
    details = tuple(wrong if each == right else each for each in errand.wish.details)
    failing = Exchange(Move.REQUEST, (replace(errand.wish, details=details),), ((failure,),))
    corrected = _request(replace(errand, wish=replace(errand.wish, details=(right,))), Move.CORRECT)
    return [failing, corrected] if calls.rng.random() < 0.5 else [failing]


def _passing_error(calls: CallPlanner) -> Exchanges:
    errand = yield from calls.direct(calls.any_tool())
    failure = Action(errand.actions[0].call, PASSING_ERROR, failed=True, simulated=True)
    return [_request(replace(errand, actions=(failure, *errand.actions)))]


def _no_fit(calls: CallPlanner) -> Exchanges:
    goal = calls.least_covered(calls.known.wordings.off_topic, str)
    calls.count(goal)
    before = (yield from _one_call(calls)) if calls.rng.random() < 0.2 else []
    return [*before, Exchange(Move.OFF_TOPIC, (Wish(goal),))]


def _small_talk(calls: CallPlanner) -> Exchanges:
    def chat(occasion: str) -> Exchange:
        return Exchange(Move.CHAT, (Wish(calls.rng.choice(PROMPTS["small_talk"][occasion])),))

    chance = calls.rng.random()
    if chance < 0.2:
        return [chat("alone")]
    request = _request((yield from calls.errand(calls.any_tool())))
    return [chat("alone"), request] if chance < 0.35 else [request, chat("after")]
