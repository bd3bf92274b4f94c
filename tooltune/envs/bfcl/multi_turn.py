"""BFCL's multi-turn items, their two verdicts, and the environment that plays them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tooltune.envs.bfcl.backends import Backends
from tooltune.envs.verdicts import Verdict, unusable_step
from tooltune.trace import Call, Json, Reply, Tool, Turn

CATEGORIES = ["multi_turn_base", "multi_turn_miss_func", "multi_turn_miss_param", "multi_turn_long_context"]


@dataclass(frozen=True)
class ScriptedTurn:
    """One user turn. `new_tools` were withheld until now, and `reference` holds the right calls as Python text."""

    turns: tuple[Turn, ...]
    new_tools: tuple[Tool, ...]
    reference: list[str]


@dataclass(frozen=True)
class MultiTurnItem:
    id: str
    category: str
    tools: tuple[Tool, ...]
    requests: tuple[ScriptedTurn, ...]
    classes: list[str]
    initial: Json

    def backends(self) -> Backends:
        return Backends(self.classes, self.initial, long_context="long_context" in self.category)

    def reference_turns(self) -> tuple[Turn, ...]:
        """The conversation with the right calls, and without their results."""
        backends = self.backends()
        turns: list[Turn] = []
        for request in self.requests:
            turns += [*request.turns, Turn("assistant", calls=tuple(map(backends.read_call, request.reference)))]
        return tuple(turns)


class Referee:
    """Runs a model's calls beside the reference's, and judges each user turn as it ends."""

    def __init__(self, item: MultiTurnItem) -> None:
        self._item = item
        self._ours = item.backends()
        self._reference = item.backends()
        self._results: Counter[str] = Counter()
        self._has_called = False
        self.turns_ended = 0
        # The first error that fails the item officially, and the first that fails it only strictly.
        self.official_error: str | None = None
        self.strict_error: str | None = None

    def run(self, calls: Sequence[Call]) -> list[str]:
        results = [self._ours.run(call) for call in calls]
        self._results.update(results)
        self._has_called |= bool(calls)
        return results

    def end_turn(self) -> None:
        sources = self._item.requests[self.turns_ended].reference
        true_results = Counter(self._reference.run(self._reference.read_call(source)) for source in sources)
        if sources:
            self.official_error = self.official_error or self._error(true_results)
        elif self._has_called:  # The official checker never looks at such a turn.
            self.strict_error = self.strict_error or "needless call"
        self.turns_ended += 1
        self._has_called = False

    def _error(self, true_results: Counter[str]) -> str | None:
        if not self._has_called:
            return "no call"
        if not self._ours.has_state_of(self._reference):
            return "wrong state"
        # A result from an earlier turn counts too, since the model need not ask again.
        return None if true_results <= self._results else "missing result"

    def verdict(self) -> Verdict:
        is_whole = self.turns_ended == len(self._item.requests)
        valid = is_whole and self.official_error is None
        error = self.strict_error or self.official_error or (None if is_whole else "wrong number of turns")
        return Verdict(self._item.id, self._item.category, valid, error is None, error)


def judge_turns(item: MultiTurnItem, turns: Sequence[Sequence[Sequence[Call] | None]]) -> Verdict:
    """For calls that were made elsewhere: those of each step of each user turn. None is a step that did not parse."""
    referee = Referee(item)
    if len(turns) == len(item.requests):
        for steps in turns:
            for calls in steps:
                if calls is None:
                    referee.strict_error = referee.strict_error or "format"
                referee.run(calls or ())
            referee.end_turn()
    return referee.verdict()


# The official code ends an item with a turn's step of this number that makes calls.
LAST_CALLING_STEP = 21


class MultiTurn:
    """It ends with the first turn that fails officially, since no later one could change either verdict."""

    def __init__(self, item: MultiTurnItem) -> None:
        self.tools = item.tools
        self._item = item
        self._referee = Referee(item)
        self._failure: Reply | None = None

    def start(self) -> tuple[Turn, ...]:
        """Also starts each later user turn."""
        request = self._item.requests[self._referee.turns_ended]
        self.tools += request.new_tools
        self._calling_steps = 0
        return request.turns

    def step(self, reply: Reply) -> tuple[Turn, ...] | None:
        referee = self._referee
        if reply.status == "failed":
            self._failure = reply
            return None
        referee.strict_error = referee.strict_error or unusable_step(reply)
        if not reply.calls or any(call.quoted for call in reply.calls):  # Officially, that does not parse either.
            referee.end_turn()
            is_over = referee.official_error or referee.turns_ended == len(self._item.requests)
            return None if is_over else self.start()
        results = referee.run(reply.calls)
        self._calling_steps += 1
        if self._calling_steps < LAST_CALLING_STEP:
            return tuple(Turn("tool", result) for result in results)
        referee.strict_error = "loop"
        referee.end_turn()
        return None

    def verdict(self) -> Verdict:
        verdict = self._referee.verdict()
        if self._failure is None:
            return verdict
        return replace(verdict, error=unusable_step(self._failure), detail=self._failure.text)

    def close(self) -> None:
        """The back ends live in memory."""
