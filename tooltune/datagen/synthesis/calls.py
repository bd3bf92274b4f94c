"""Plans the calls behind one wish, with the tools, arguments and values that have been covered least."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.knowledge import Knowledge
from tooltune.datagen.synthesis.plan import Detail, Wish, value_feature
from tooltune.datagen.synthesis.seeds import Link
from tooltune.datagen.synthesis.teacher import Asking
from tooltune.datagen.synthesis.text import as_text, fields
from tooltune.datagen.synthesis.toolbox import Action
from tooltune.schema import violation
from tooltune.trace import Call, Json

T = TypeVar("T")

_LONGEST_RESULT = 4000
# More values than this in one sentence are beyond a weak teacher.
_MOST_OPTIONAL = 2


class NoPlan(Exception):
    """These tools, or these values, do not allow the conversation that was drawn."""


@dataclass(frozen=True)
class Errand:
    """A wish, with the calls that grant it, each after the one before."""

    wish: Wish
    actions: tuple[Action, ...]


class CallPlanner:
    """For one conversation. `covered` counts the features of all plans so far."""

    def __init__(self, knowledge: Knowledge, covered: Counter[str], rng: Random) -> None:
        self.known = knowledge
        self.rng = rng
        self._covered = covered
        self._has_simulated_a_change = False

    def least_covered(self, options: Sequence[T], feature: Callable[[T], str]) -> T:
        """With some chance in it, so that the same things do not always come together."""
        if not options:
            raise NoPlan("nothing to choose from")
        return min(options, key=lambda each: (self._covered[feature(each)] + 1) * self.rng.uniform(1, 2))

    def count(self, feature: str) -> None:
        self._covered[feature] += 1

    def can_follow(self, tool: str) -> bool:
        """A real tool knows nothing of a simulated change, and its result could contradict it."""
        return not (self._has_simulated_a_change and tool in self.known.toolbox.runnable)

    def any_tool(self, among: Sequence[str] | None = None) -> str:
        options = self.known.usable if among is None else among
        return self.least_covered(list(filter(self.can_follow, options)), str)

    def lookups_for(self, tool: str) -> list[Link]:
        """The links by which an id can be looked up, with no need to ask for that."""
        return [link for link in self.known.links if link.target == tool and self.known.is_lookup(link)]

    def errand(self, tool: str, given: Json | None = None, referred: dict[str, str] | None = None) -> Asking[Errand]:
        """As the seeds' users would ask for it. The arguments in `referred` are `given`, and are not said."""
        given = given or {}
        for link in self.lookups_for(tool):
            is_usual = self.known.seeds.users_never_say(link.argument) and self.rng.random() < 0.9
            if link.argument not in given and is_usual and self.can_follow(link.source):
                return (yield from self.looked_up(link, given, referred))
        return (yield from self.direct(tool, given, referred))

    def direct(self, tool: str, given: Json | None = None, referred: dict[str, str] | None = None) -> Asking[Errand]:
        action = yield from self.act(tool, given or {})
        return Errand(self.wish(action.call, referred or {}), (action,))

    def looked_up(
        self, link: Link, given: Json | None = None, referred: dict[str, str] | None = None
    ) -> Asking[Errand]:
        """The user gives what the lookup needs, in place of the id."""
        lookup = yield from self.act(link.source, {}, optional=False)
        errand = yield from self.fed(link, lookup, given or {}, referred or {})
        details = self.wish(lookup.call, {}).details + errand.wish.details
        wish = replace(errand.wish, details=details, referred=referred or {}, lookups=(link.source,))
        return Errand(wish, (lookup, *errand.actions))

    def fed(self, link: Link, source: Action, given: Json, referred: dict[str, str]) -> Asking[Errand]:
        """A call that takes a value from this result, and shares the source's other arguments."""
        if not self.can_follow(link.target):
            raise NoPlan("a real tool would be given a simulated value")
        value = self.field(link, source)
        is_alone = sum(key == link.key for key, _ in fields(source.result)) == 1
        shared = self.shared(source.call, link.target)
        how = "that" if is_alone else "the first"
        pointed_to = referred | dict.fromkeys(shared, "the same") | {link.argument: how}
        return (yield from self.direct(link.target, shared | given | {link.argument: value}, pointed_to))

    def field(self, link: Link, source: Action) -> Any:
        for key, value in fields(source.result):
            if key == link.key:
                return value
        raise NoPlan(f"the result of {link.source} has no {link.key}")

    def shared(self, earlier: Call, tool: str) -> Json:
        """The arguments of an earlier call that this tool needs too."""
        before = self.known.toolbox.arguments[earlier.name]
        return {
            argument.name: earlier.arguments[argument.name]
            for argument in self.known.toolbox.arguments[tool]
            if argument.is_required and argument.name in earlier.arguments and any(map(argument.is_like, before))
        }

    def act(self, tool: str, given: Json, optional: bool = True, may_fail: bool = False) -> Asking[Action]:
        toolbox = self.known.toolbox
        for _ in range(3):
            call = Call(tool, self._arguments(tool, given, optional))
            if violation(toolbox.tools[tool].schema, call.arguments):
                continue
            action = yield from toolbox.answer(call, self.rng)
            if action and action.result and len(action.result) <= _LONGEST_RESULT and (may_fail or not action.failed):
                self._has_simulated_a_change |= action.simulated
                self._covered.update([tool, *(value_feature(tool, *each) for each in call.arguments.items())])
                return action
        self.count(tool)  # Or a tool that always fails would always be chosen.
        raise NoPlan(f"no call to {tool} gave a result that could be used")

    def wish(self, call: Call, referred: dict[str, str]) -> Wish:
        arguments = [each for each in self.known.toolbox.arguments[call.name] if each.name in call.arguments]
        details = (self.detail(each, call.arguments[each.name]) for each in arguments if each.name not in referred)
        return Wish(self.goal(call.name), call.name, tuple(details), referred)

    def goal(self, tool: str) -> str:
        own, *others = self.known.wordings.goals[tool]
        return self.rng.choice(others) if others and self.rng.random() < 0.7 else own

    def detail(self, argument: Argument, value: Any) -> Detail:
        meaning = argument.meanings.get(as_text(value))
        return Detail(argument, meaning if meaning and self.rng.random() < 0.7 else value)

    def _arguments(self, tool: str, given: Json, optional: bool) -> Json:
        """In the order of the schema."""
        listed = self.known.toolbox.arguments[tool]
        may_add = [each for each in listed if optional and not each.is_required and self._pool(each)]
        count = min(len(may_add), self.rng.choice([0, 0, 1, 1, _MOST_OPTIONAL]))
        added = self.rng.sample(may_add, count)
        arguments = {}
        for argument in listed:
            if argument.name in given:
                arguments[argument.name] = given[argument.name]
            elif argument.is_required or argument in added:
                arguments[argument.name] = self.value(argument)
        return arguments

    def value(self, argument: Argument) -> Any:
        return self.least_covered(self._pool(argument), lambda each: value_feature(argument.tool, argument.name, each))

    def _pool(self, argument: Argument) -> list[Any]:
        """Nobody asks for a flag to be as it is anyway."""
        pool = self.known.values.good[argument]
        if argument.is_required or argument.schema.get("type") != "boolean":
            return pool
        return [each for each in pool if each != bool(argument.default)]
