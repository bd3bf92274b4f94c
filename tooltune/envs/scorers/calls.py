"""Scores the calls of one attempt at a task against those of its reference."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tooltune.envs.reference import Matcher, RecordedCall, UserTurn, recorded_calls
from tooltune.envs.scorers.steps import argument_error, value_key
from tooltune.envs.verdicts import Mistake
from tooltune.tools.executor import Result
from tooltune.tools.results import is_error, not_done
from tooltune.trace import Call, Trace, Turn

# In one user turn, it is a loop to make a call this many times more than the reference does.
_REPEATS = 2


class CallScorer:
    """`place` is where a reply stands in the conversation, and `number` where a call stands in its reply."""

    def __init__(self, trace: Trace, read_only: Collection[str]) -> None:
        self.unwanted_writes = 0
        self.matcher = Matcher(trace)
        self._trace = trace
        self._read_only = read_only
        self._recorded = recorded_calls(trace)

    def begin(self, turn: UserTurn) -> None:
        self._turn = turn
        self._not_made = list(turn.calls)
        self._extra: Counter[object] = Counter()
        self._wrong_lookups: dict[str, Mistake] = {}

    @property
    def required(self) -> list[RecordedCall]:
        """The calls of this user turn that the model has yet to make."""
        return [each for each in self._not_made if each.is_required]

    @property
    def loops(self) -> bool:
        return max(self._extra.values(), default=0) > _REPEATS

    def recorded(self, call: Call) -> RecordedCall | None:
        """The same call in the reference. Of a failed try of weight 0 and its retry, that is the retry."""
        return self.matcher.find(call, [*self.required, *self._not_made, *self._recorded])

    def reference_step(self) -> Turn | None:
        """The reference's next step, less the calls that the model has made by now."""
        if self.matcher.results_differ:  # Its arguments and its words may then be untrue here.
            return None
        required = self.required
        if not required:
            return self._turn.answer
        whole = self._trace.turns[required[0].step]
        calls = tuple(each.call for each in required if each.step == required[0].step)
        return whole if calls == whole.calls else Turn("assistant", calls=calls)

    def score(self, call: Call, result: Result, place: int, number: int, instead: Turn | None) -> Mistake | None:
        """Ticks the call off, or says what is wrong with it."""
        same = [each for each in self._not_made if self.matcher.find(call, [each])]
        if not same:
            return self._score_extra(call, Mistake("extra call", f"it called {call.name}", place, instead, call=number))
        failed = self._failed(call, result.text, result.failed)
        alike = [each for each in same if self._failed_then(each) == failed]
        if failed and not alike and not self._flag_was_false(same[0], result):
            return Mistake("tool error", f"{call.name} answered: {result.text[:200]}", place, instead, call=number)
        match = min(alike or same, key=lambda each: not each.is_required)
        # After a success, the tries that failed in the reference are no longer needed, and would be a second success.
        spent = [each for each in same if not failed and self._failed_then(each) and each.step < match.step]
        self._not_made = [each for each in self._not_made if each is not match and each not in spent]
        if match.result:
            self.matcher.learn(match.result.content, result.text)
        return None

    def skipped(self, place: int, instead: Turn | None) -> Mistake | None:
        """What is wrong with an answer at this point. A lookup with wrong arguments explains one that is missing."""
        if not self.required:
            return None
        name = self.required[0].call.name
        skipped = Mistake("skipped action", f"it answered without calling {name}", place, instead)
        return self._wrong_lookups.get(name, skipped)

    def _failed(self, call: Call, result: str, marked: bool) -> bool:
        return is_error(result, marked) or (call.name not in self._read_only and bool(not_done(result)))

    def _failed_then(self, recorded: RecordedCall) -> bool:
        result = recorded.result
        return result is not None and self._failed(recorded.call, result.content, result.failed)

    def _flag_was_false(self, recorded: RecordedCall, result: Result) -> bool:
        """With no recorded result to compare with, `{"archived": false}` may be what the call is meant to give."""
        return recorded.result is None and not is_error(result.text, result.failed)

    def _score_extra(self, call: Call, mistake: Mistake) -> Mistake | None:
        self._extra[value_key(call.to_json())] += 1
        if meant := next((each.call for each in self.required if each.call.name == call.name), None):
            given, right = self.matcher.differing(call, meant)
            detail = f"{call.name} got {given} where the reference has {right}"
            if given == right:
                detail = f"{call.name} got {given} as in the reference, but the real tools gave another value"
            mistake = replace(mistake, kind=argument_error(given, right), detail=detail)
        if call.name not in self._read_only:
            self.unwanted_writes += any(tool.name == call.name for tool in self._trace.tools)
            return mistake
        if meant:
            self._wrong_lookups.setdefault(call.name, mistake)
        return None
