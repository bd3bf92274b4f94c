"""A trace as an environment: its user turns are replayed, and the model's calls are answered and judged."""

from collections import Counter, deque

from tooltune.envs.items import TASKS
from tooltune.envs.reference import Matcher, RecordedCall, recorded_calls, user_turns
from tooltune.envs.scorers.steps import argument_error, value_key
from tooltune.envs.verdicts import Mistake, Verdict, unusable_step
from tooltune.tools.executor import Executor, Result, Session, ToolsBroke, error_result, no_such_tool
from tooltune.trace import Call, Reply, Trace, Turn

NOT_RECORDED = "has no result for these arguments"
# In one user turn, it is a loop to make a call this many times more than the reference does,
_REPEATS = 2
# or to take this many more steps.
_SPARE_STEPS = 6
# The tools' own check of the state cannot overrule these.
_ENDS_THE_ATTEMPT = {"format", "cut off", "failed", "too long", "loop", "no answer", "tool failure"}


def most_steps(trace: Trace) -> int:
    """No attempt at this task takes more."""
    return sum(len(turn.calls) + _SPARE_STEPS + 1 for turn in user_turns(trace))


class Conversation:
    """With no executor, a call gets its recorded result, and one that was not recorded gets an error.

    The attempt ends with the first user turn that goes wrong, since the user's next words would not fit it. With tools
    that check their own state it goes on, as another way may lead there.
    """

    def __init__(self, task_id: str, trace: Trace, executor: Executor | None) -> None:
        self.tools = trace.tools
        self._mistakes: list[Mistake] = []
        self._id = task_id
        self._trace = trace
        self._recorded = recorded_calls(trace)
        self._matcher = Matcher(trace)
        self._session = Session(executor) if executor else None
        self._checks_state = bool(executor and executor.has_check)
        self._read_only = {*trace.read_only, *(executor.read_only if executor else ())}
        self._waiting = deque(user_turns(trace))
        # Where the model's next reply stands in the conversation, and what the reference does there.
        self._place = 0
        self._instead: Turn | None = None
        self._is_over = False

    def start(self) -> tuple[Turn, ...]:
        given = self._begin_user_turn()
        self._place = len(given)
        return given

    def _begin_user_turn(self) -> tuple[Turn, ...]:
        self._turn = self._waiting.popleft()
        self._not_made = list(self._turn.calls)
        self._extra: Counter[object] = Counter()
        self._steps_left = len(self._turn.calls) + _SPARE_STEPS
        return self._turn.given

    def step(self, reply: Reply) -> tuple[Turn, ...] | None:
        self._instead = self._reference_step()
        following = self._answer(reply)
        self._place += 1 + len(following or ())
        self._is_over = following is None
        return following

    def _answer(self, reply: Reply) -> tuple[Turn, ...] | None:
        if kind := unusable_step(reply):
            self._note(kind, reply.text if reply.status == "failed" else "")
            return None
        if not reply.calls:
            self._judge_answer(reply)
            return self._next_user_turn(())
        try:
            results = tuple(self._run(call) for call in reply.calls)
        except ToolsBroke as broke:
            self._note("tool failure", str(broke))
            return None
        self._steps_left -= 1
        if self._steps_left < 0 or max(self._extra.values(), default=0) > _REPEATS:
            self._note("loop", f"it keeps calling {reply.calls[0].name}")
            return None
        turns = tuple(Turn("tool", result.text, failed=result.failed) for result in results)
        if self._turn.answer is None and not self._required():
            return self._next_user_turn(turns)
        return turns

    def verdict(self) -> Verdict:
        if not self._is_over and not self._mistakes:  # The rollout's limit came first, with nothing wrong so far.
            return Verdict(self._id, TASKS, False, False, "cut off", detail="it had steps left to take")
        ended_by = [mistake for mistake in self._mistakes if mistake.kind in _ENDS_THE_ATTEMPT]
        if self._checks_state and not ended_by:
            ended_by = self._judge_state()
        # What ended it says more than the first mistake does: a loop starts with an extra call.
        mistake = next(iter([*ended_by, *self._mistakes]), None)
        if mistake is None:
            return Verdict(self._id, TASKS, True, True, None)
        first = None if mistake.kind == "wrong state" else self._mistakes[0]  # No one reply is to blame for that.
        return Verdict(self._id, TASKS, False, False, mistake.kind, detail=mistake.detail, mistake=first)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _required(self) -> list[RecordedCall]:
        return [each for each in self._not_made if each.is_required]

    def _reference_step(self) -> Turn | None:
        """The reference's next step, less the calls that the model has made by now."""
        if self._matcher.results_differ:  # Its arguments and its words may then be untrue here.
            return None
        required = self._required()
        if not required:
            return self._turn.answer
        whole = self._trace.turns[required[0].step]
        calls = tuple(each.call for each in required if each.step == required[0].step)
        return whole if calls == whole.calls else Turn("assistant", calls=calls)

    def _note(self, kind: str, detail: str) -> None:
        self._mistakes.append(Mistake(kind, detail, self._place, self._instead))

    def _next_user_turn(self, results: tuple[Turn, ...]) -> tuple[Turn, ...] | None:
        if not self._waiting or (self._mistakes and not self._checks_state):
            return None
        return results + self._begin_user_turn()

    def _judge_answer(self, reply: Reply) -> None:
        if required := self._required():
            self._note("skipped action", f"it answered without calling {required[0].call.name}")
        elif not reply.has_words and self._needs_words():
            self._note("no answer", "it said only that no tool fits")

    def _needs_words(self) -> bool:
        """A refusal in the reference is also met by "no tool fits". An account of results, or a question, is not."""
        answer = self._turn.answer
        if answer is None or not answer.has_words:
            return False
        return bool(self._turn.calls) or answer.content.rstrip().endswith("?")

    def _run(self, call: Call) -> Result:
        match = self._matcher.find(call, self._not_made)
        result = self._result(call, match)
        if match is None:
            self._extra[value_key(call.to_json())] += 1
            if call.name not in self._read_only:
                self._note_extra(call)
        elif result.failed and not _was_an_error(match):
            self._note("tool error", f"{call.name} answered: {result.text[:200]}")
        else:
            self._not_made.remove(match)
            if match.result:
                self._matcher.learn(match.result.content, result.text)
        return result

    def _result(self, call: Call, match: RecordedCall | None) -> Result:
        names = [tool.name for tool in self.tools]
        if call.name not in names:  # Also if the executor has it: the task did not offer it.
            return error_result(no_such_tool(call.name, names))
        if self._session:
            return self._session.call(call)
        match = match or self._matcher.find(call, self._recorded)
        if match is None:
            return error_result(f"{call.name} {NOT_RECORDED}")
        return Result(match.result.content, match.result.failed) if match.result else Result("ok")

    def _note_extra(self, call: Call) -> None:
        meant = next((each.call for each in self._required() if each.call.name == call.name), None)
        if meant is None:
            self._note("extra call", f"it called {call.name}")
            return
        given, right = self._matcher.differing(call, meant)
        self._note(argument_error(given, right), f"{call.name} got {given} where the reference has {right}")

    def _judge_state(self) -> list[Mistake]:
        assert self._session is not None
        try:
            is_right = self._session.check(self._trace.to_json())
        except ToolsBroke as broke:
            self._note("tool failure", str(broke))
            return self._mistakes[-1:]
        if is_right:
            self._mistakes.clear()
        elif is_right is not None and not self._mistakes:
            self._note("wrong state", "the tools' own check fails")
        return []


def _was_an_error(recorded: RecordedCall) -> bool:
    """Few logs mark their errors, so the word counts too."""
    result = recorded.result
    return result is not None and (result.failed or "error" in result.content[:200].lower())
