"""A trace as an environment, made of three parts: a user, the tools, and the scorers of calls and answers."""

from collections.abc import Sequence
from dataclasses import replace

from tooltune.envs.environment import Asking, Following
from tooltune.envs.items import TASKS
from tooltune.envs.reference import user_turns
from tooltune.envs.scorers.answers import untruth
from tooltune.envs.scorers.calls import CallScorer
from tooltune.envs.scorers.outcomes import QUESTION_MARKS, asks
from tooltune.envs.toolbox import RecordedTools
from tooltune.envs.users import MOST_QUESTIONS, ScriptedUser
from tooltune.envs.verdicts import TOOLS_DOWN, UNTRUE_ANSWER, Mistake, Verdict, unusable_step
from tooltune.tools.executor import ToolsBroke, ToolsDown, error_result, no_such_tool
from tooltune.trace import Reply, Trace, Turn

# In one user turn, it is a loop to take this many more steps than the reference has calls.
_SPARE_STEPS = 6
# The tools' own check of the state cannot overrule these.
_ENDS_THE_ATTEMPT = {"format", "cut off", "failed", "too long", "loop", "no answer", "tool failure", TOOLS_DOWN}


def most_steps(trace: Trace) -> int:
    """No attempt at this task takes more."""
    return sum(len(turn.calls) + _SPARE_STEPS + MOST_QUESTIONS + 1 for turn in user_turns(trace))


class Conversation:
    """By default the user is scripted, and calls get their recorded results.

    The attempt ends with the first user turn whose calls go wrong, since the user's next words would not fit it. With
    tools that check their own state it goes on, as another way may lead there. It also goes on after an untrue answer,
    so that all its calls are scored.
    """

    def __init__(
        self, task_id: str, trace: Trace, toolbox: RecordedTools | None = None, user: ScriptedUser | None = None
    ) -> None:
        self.tools = trace.tools
        self._id = task_id
        self._trace = trace
        self._toolbox = toolbox or RecordedTools()
        self._user = user or ScriptedUser(trace)
        self._calls = CallScorer(trace, {*trace.read_only, *self._toolbox.read_only})
        self._mistakes: list[Mistake] = []
        self._untrue: Mistake | None = None
        self._turns: list[Turn] = []
        # What the reference does in the place of the reply that is being scored.
        self._instead: Turn | None = None
        self._is_over = False

    def start(self) -> tuple[Turn, ...]:
        self._turns += self._begin_user_turn()
        return tuple(self._turns)

    def step(self, reply: Reply) -> Asking[Following]:
        self._instead = self._calls.reference_step()
        following: Following = None
        if kind := unusable_step(reply):
            self._note(kind, reply.text if reply.status == "failed" else "")
        elif reply.calls:
            following = self._after_calls(reply)
        elif self._calls.required and asks(reply.content) and self._user.takes_questions:
            following = yield from self._after_question(reply)
        else:
            following = self._after_answer(reply)
        self._turns += [reply.as_turn(), *(following or ())]
        self._is_over = following is None
        return following

    def verdict(self) -> Verdict:
        if not self._is_over and not self._mistakes:  # The rollout's limit came first, with nothing wrong so far.
            return Verdict(self._id, TASKS, False, False, "cut off", detail="it had steps left to take")
        state = self._check_state() if self._toolbox.checks_state and not self._ended_by() else None
        verdict = Verdict(self._id, TASKS, True, True, None, calls_right=True, state=state)
        verdict = replace(verdict, unwanted_writes=0 if state else self._calls.unwanted_writes)
        if self._mistakes and not state:
            # What ended it says more than the first mistake does: a loop starts with an extra call.
            named = self._ended_by() or self._mistakes[0]
            first = min(filter(None, [*self._mistakes, self._untrue]), key=lambda mistake: mistake.turn)
            only_words = [mistake.kind for mistake in self._mistakes] == ["no answer"] and not self._user.has_more
            return replace(verdict.failed(first), error=named.kind, detail=named.detail, calls_right=only_words)
        if state is False:  # No one reply is to blame for that.
            wrong = Mistake("wrong state", "the tools' own check fails", len(self._turns) - 1)
            return replace(verdict.failed(wrong), mistake=None, calls_right=False)
        return verdict.failed(self._untrue) if self._untrue else verdict

    def close(self) -> None:
        self._toolbox.close()

    def _begin_user_turn(self) -> tuple[Turn, ...]:
        self._turn = self._user.next_turn()
        self._calls.begin(self._turn)
        self._steps_left = len(self._turn.calls) + _SPARE_STEPS
        return self._turn.given

    def _next_user_turn(self, results: Sequence[Turn] = ()) -> Following:
        if not self._user.has_more or (self._mistakes and not self._toolbox.checks_state):
            return None
        return (*results, *self._begin_user_turn())

    def _after_calls(self, reply: Reply) -> Following:
        assert reply.calls
        offered = [tool.name for tool in self.tools]
        results = []
        for number, call in enumerate(reply.calls):
            try:
                if call.name in offered:
                    result = self._toolbox.run(call, self._calls.recorded(call))
                else:  # Also if the real tools have it: the task did not offer it.
                    result = error_result(no_such_tool(call.name, offered))
            except ToolsBroke as broke:
                self._note_breakdown(broke)
                return None
            if mistake := self._calls.score(call, result, len(self._turns), number, self._instead):
                self._mistakes.append(mistake)
            results.append(Turn("tool", result.text, failed=result.failed))
        self._steps_left -= 1
        if self._steps_left < 0 or self._calls.loops:
            self._note("loop", f"it keeps calling {reply.calls[0].name}")
            return None
        if self._turn.answer is None and not self._calls.required:
            return self._next_user_turn(results)
        return tuple(results)

    def _after_question(self, reply: Reply) -> Asking[Following]:
        self._score_words(reply, None)
        said = yield from self._user.answer([*self._turns, reply.as_turn()])
        if said.status != "ok" or not said.has_words:
            self._note("failed", f"the simulated user gave no reply: {said.text[:200]}")
            return None
        return (Turn("user", said.content.strip()),)

    def _after_answer(self, reply: Reply) -> Following:
        if skipped := self._calls.skipped(len(self._turns), self._instead):
            self._mistakes.append(skipped)
        elif not reply.has_words and self._needs_words():
            self._note("no answer", "it said only that no tool fits")
        if reply.has_words and (not self._mistakes or self._toolbox.checks_state):
            self._score_words(reply, self._turn.answer)
        return self._next_user_turn()

    def _score_words(self, reply: Reply, reference: Turn | None) -> None:
        words = self._calls.matcher.as_it_would_be(reference.content) if reference and reference.has_words else ""
        found = untruth(reply.content, self._turns, self.tools, words, awaits_reply=self._user.has_more)
        if found and not self._untrue:
            self._untrue = Mistake(UNTRUE_ANSWER, found.why, len(self._turns), self._instead, found.words)

    def _needs_words(self) -> bool:
        """A refusal in the reference is also met by "no tool fits". An account of results, or a question, is not."""
        answer = self._turn.answer
        if answer is None or not answer.has_words:
            return False
        return bool(self._turn.calls) or answer.content.rstrip().endswith(QUESTION_MARKS)

    def _check_state(self) -> bool | None:
        try:
            return self._toolbox.check_state(self._trace)
        except ToolsBroke as broke:
            self._note_breakdown(broke)
            return None

    def _ended_by(self) -> Mistake | None:
        return next((mistake for mistake in self._mistakes if mistake.kind in _ENDS_THE_ATTEMPT), None)

    def _note(self, kind: str, detail: str) -> None:
        self._mistakes.append(Mistake(kind, detail, len(self._turns) - self._is_over, self._instead))

    def _note_breakdown(self, broke: ToolsBroke) -> None:
        self._note(TOOLS_DOWN if isinstance(broke, ToolsDown) else "tool failure", str(broke))
