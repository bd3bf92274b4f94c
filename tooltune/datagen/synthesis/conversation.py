"""Plays one scenario: the simulated user, the teacher as the assistant, and the tools. Each step is checked."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

from tooltune.datagen import checks
from tooltune.datagen.checks import NOT_A_MESSAGE, UNGROUNDED, Fault
from tooltune.datagen.judging import REQUESTS, RULES_BY_STEP, judged_fault, request_fault, rule_fault
from tooltune.datagen.synthesis import steering
from tooltune.datagen.synthesis.likeness import Likeness
from tooltune.datagen.synthesis.scenarios import Beat, Kind, Scenario
from tooltune.datagen.synthesis.seeds import Action
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.simulation import simulated
from tooltune.datagen.synthesis.toolbox import ToolState
from tooltune.datagen.synthesis.user import ScenarioUser
from tooltune.datagen.synthesis.variations import is_question
from tooltune.datagen.synthesis.wordings import worded
from tooltune.envs.environment import Asking
from tooltune.envs.scorers.mentions import mentions
from tooltune.envs.scorers.values import Given
from tooltune.envs.users import MOST_QUESTIONS
from tooltune.tools.executor import ToolsBroke, ToolsDown
from tooltune.tools.results import fields
from tooltune.trace import Call, Turn

OFF_SCENARIO = "off_scenario"
NO_RESULT = "no_result"

# In one user turn.
_MOST_STEPS = 8
# A message whose first so many characters are the assistant's is no user's.
_ECHO = 32


@dataclass
class Written:
    """A conversation, up to its fault if it has one. `simulated` are the places of those calls among its `actions`."""

    scenario: Scenario
    kind: Kind
    turns: list[Turn]
    actions: list[Action] = field(default_factory=list)
    simulated: list[int] = field(default_factory=list)
    fault: Fault | None = None
    is_repaired: bool = False


class Rejected(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def write(setting: Setting, scenario: Scenario) -> Asking[Written]:
    """If a reply is to blame, it is played once more with the reason. The turns before it come from the journal."""
    written = yield from Playthrough(setting, scenario).play()
    # Told only that a request is not met, a small teacher makes the same calls, and a false excuse.
    is_vague = setting.assistant.uses_menu and written.fault and written.fault.reason == checks.JUDGED_WRONG
    if written.fault and written.fault.turn is not None and not is_vague:
        written = yield from Playthrough(setting, scenario, written).play()
    return written


class Playthrough:
    """One attempt at a scenario. `failed` is the attempt before it, which this one mends."""

    def __init__(self, setting: Setting, scenario: Scenario, failed: Written | None = None) -> None:
        self._setting = setting
        self._scenario = scenario
        self._mending = failed.fault if failed else None
        self._failed_turns = failed.turns if failed else []
        self._user = ScenarioUser(setting, scenario)
        self._assistant = replace(setting.assistant, examples=[scenario.model]) if scenario.model else setting.assistant
        self._likeness = Likeness(setting, scenario.model) if scenario.model and setting.rules else None
        self._state = ToolState(setting.toolbox)
        self._turns = [Turn("system", setting.system)] if setting.system else []
        self._written = Written(scenario, scenario.kind, self._turns, is_repaired=failed is not None)
        # The calls since the beat began, and whether one of them failed.
        self._calls: list[Call] = []
        self._has_failed = False

    def play(self) -> Asking[Written]:
        setting, written = self._setting, self._written
        try:
            with closing(self._state):
                for beat in self._scenario.beats:
                    if written.kind is not Kind.REFUSAL:
                        yield from self._beat(beat)
            self._check_wanted()
            subjects = steering.subjects(setting, self._scenario, written.kind is Kind.REFUSAL)
            written.fault = yield from judged_fault(setting.tools, self._turns, subjects)
        except Rejected as rejected:
            written.fault = rejected.fault
        return written

    def _beat(self, beat: Beat) -> Asking[None]:
        self._calls, self._has_failed = [], False
        message = (yield from worded(self._setting, beat.wish)) if beat.wish else ""
        message = message or beat.words or (yield from self._user.say(beat, self._turns))
        for questions_left in range(MOST_QUESTIONS, -1, -1):
            self._add_message((yield from self._setting.language.translated(message)))
            yield from self._assistant_turn(beat)
            if not (questions_left and self._may_wait(beat)):
                break
            message = yield from self._user.answer(beat, self._turns)
            # A user who says it all again presses a small teacher into what the rule forbids.
            if not message or (beat.is_open and Turn("user", message) in self._turns):
                break
        if beat.fails and not self._has_failed:
            raise Rejected(Fault(OFF_SCENARIO, "no call gave an error"))
        if unused := steering.unused_value(self._setting, beat, self._turns):
            raise Rejected(Fault(OFF_SCENARIO, f"the user gave {unused}, and no call has it"))
        if missing := self._missing(beat):
            # The teacher is not pressed to make the call, since a rule may forbid it. A weak one often just stops.
            has_cause = self._setting.is_strong or (self._has_failed and self._setting.rules)
            if not (self._calls and has_cause and REQUESTS in self._setting.judged):
                raise Rejected(Fault(OFF_SCENARIO, f"{missing[0]} was not called"))
            self._written.kind = Kind.REFUSAL

    def _missing(self, beat: Beat) -> list[str]:
        distinct = [call for place, call in enumerate(self._calls) if call not in self._calls[:place]]
        return list(Counter(beat.calls) - Counter(call.name for call in distinct))

    def _may_wait(self, beat: Beat) -> bool:
        """Whether the assistant's words may be a question that the user must answer."""
        has_acted = any(call.name not in self._setting.toolbox.read_only for call in self._calls)
        if self._scenario.model:
            return False
        last = self._turns[-1]
        # A small teacher's user finds a question in any words.
        is_open = beat.is_open and not has_acted and (self._setting.is_strong or is_question(last.content))
        return last.has_words and (bool(self._missing(beat)) or is_open)

    def _add_message(self, message: str) -> None:
        self._turns.append(Turn("user", message))
        if not message:
            raise Rejected(Fault(NOT_A_MESSAGE, "the teacher wrote no message for the user"))
        if any(turn.role == "assistant" and turn.content[:_ECHO] == message[:_ECHO] for turn in self._turns[-2:-1]):
            raise Rejected(Fault(NOT_A_MESSAGE, "the user repeats the assistant's words"))
        if named := [name for name in self._setting.toolbox.tools if not name.isalpha() and name in message]:
            raise Rejected(Fault(NOT_A_MESSAGE, f"the user names the tool {named[0]}"))
        if not self._setting.language.fits(message):
            raise Rejected(Fault(NOT_A_MESSAGE, "the user writes in another language"))

    def _assistant_turn(self, beat: Beat) -> Asking[None]:
        setting = self._setting
        made: list[Call] = []
        for _ in range(_MOST_STEPS):
            place = len(self._turns)
            mending = self._mending
            note = mending.detail if mending and mending.turn is not None and place >= mending.turn else ""
            note = note or steering.note(setting, self._scenario, beat, self._turns)
            reply = yield from self._assistant.step(setting.tools, self._turns, note, self._off_menu(beat))
            if fault := checks.reply_fault(reply, place):
                raise Rejected(fault)
            self._turns.append(step := checks.as_step(reply))
            if fault := (yield from self._step_fault(step, made)) or (yield from self._rule_fault(step)):
                raise Rejected(fault)
            if beat.asks and not step.calls and not is_question(step.content):
                raise Rejected(Fault(checks.UNTRUE_ANSWER, "ask the user a question here, as the log does", place))
            if (words := (yield from setting.language.translated(step.content))) != step.content:
                # Only now, since some checks of an answer know only English.
                self._turns[-1] = Turn("assistant", words)
                if fault := (yield from self._step_fault(self._turns[-1], made)):
                    raise Rejected(fault)
            if not setting.language.fits(words):
                raise Rejected(Fault(NOT_A_MESSAGE, "reply in the user's language", place))
            unexpected = {*beat.not_yet, *steering.unasked(setting, self._scenario, beat)}
            if early := [call.name for call in step.calls if call.name in unexpected]:
                raise Rejected(Fault(OFF_SCENARIO, f"{early[0]} was called, which the scenario does not expect there"))
            for call in () if setting.seeds.only_calls else step.calls:
                action = yield from self._result(call, beat)
                self._turns.append(Turn("tool", action.result, failed=action.failed))
                self._has_failed |= action.failed
                if action.failed and not (beat.fails or beat.is_open or setting.rules or setting.is_strong):
                    raise Rejected(Fault(OFF_SCENARIO, f"{call.name} failed, which the scenario does not expect"))
                if self._likeness and not self._likeness.holds_for(self._written.actions):
                    raise Rejected(Fault(OFF_SCENARIO, f"{call.name} found a record of another kind than in the seed"))
                # A second try is of use only where a failure may pass, as the scenario's simulated one does.
                made += [] if action.failed and beat.fails else [call]
            self._calls += step.calls
            if not step.calls or setting.seeds.only_calls:
                return
        raise Rejected(Fault(checks.INVALID_CALL, "it keeps calling tools, and never answers"))

    def _off_menu(self, beat: Beat) -> set[str]:
        closed = steering.off_menu(
            self._setting, self._scenario, beat, self._turns, self._missing(beat), self._has_failed
        )
        if self._mending and self._mending.turn == len(self._turns):  # It would make the same call again.
            closed |= {call.name for turn in self._failed_turns[self._mending.turn :][:1] for call in turn.calls}
        return closed

    def _rule_fault(self, step: Turn) -> Asking[Fault | None]:
        """A write is held against each rule but those about other writes, and words against those about no tool."""
        setting = self._setting
        read_only = setting.toolbox.read_only
        writes = {call.name for call in step.calls} - read_only
        # A variation's words follow its seed's, unless it is there to test a rule about words.
        follows_seed = self._scenario.model and not (self._scenario.rule and self._scenario.rule.tool is None)
        if RULES_BY_STEP not in setting.judged or (not writes and (step.calls or follows_seed)):
            return None
        about = (None, *writes, *read_only) if writes else (None,)
        likeness, history, actions = self._likeness, self._turns[:-1], self._written.actions
        is_vouched_for = likeness and all(likeness.vouches_for(call, history, actions) for call in step.calls)
        # A like record may still lie beyond a rule's own number.
        for rule in (each for each in setting.rules if mentions(each.text) or not is_vouched_for):
            if rule.tool in about and (fault := (yield from rule_fault(rule.text, self._turns))):
                return fault
        return None

    def _step_fault(self, step: Turn, made: list[Call]) -> Asking[Fault | None]:
        """`made` are the calls of this user turn that are not to be repeated."""
        setting = self._setting
        history = self._turns[:-1]
        if setting.seeds.only_calls and not step.calls:
            return Fault(NOT_A_MESSAGE, "reply with a call, and not with words", len(history))
        for number, call in enumerate(step.calls):
            writes = call.name not in setting.toolbox.read_only
            if call in [*(made if writes else made[-1:]), *step.calls[:number]]:
                return Fault(checks.INVALID_CALL, f"do not repeat the call of {call.name}", len(history))
            if setting.rules and writes and (fault := setting.seeds.broken_habit(call, history)):
                return fault
        also_given = " ".join(str(value) for call in self._scenario.wanted for value in call.arguments.values())
        # A task passes what the model says from its own knowledge. Here that could only be made up.
        for mention, why in Given([*history, Turn("system", also_given)], setting.tools, "").problems(step.content):
            return Fault(checks.UNTRUE_ANSWER, f"it says {mention.text}, {why}", len(history))
        if setting.assistant.uses_menu and (quoted := steering.invented_quote(self._turns)):
            return Fault(
                checks.UNTRUE_ANSWER, f"it quotes {quoted}, which the conversation does not give", len(history)
            )
        fault = checks.step_fault(setting.tools, self._turns, setting.seeds.copied, also_given)
        if fault and fault.reason == UNGROUNDED and setting.is_strong:
            # The value may be given in words, as "fifty" or "next week" is. A weak judge vouches for made-up ids too.
            return fault if (yield from request_fault(setting.tools, self._turns)) else None
        return fault

    def _result(self, call: Call, beat: Beat) -> Asking[Action]:
        toolbox, written = self._setting.toolbox, self._written
        action = None
        examples = [each for each in self._setting.seeds.actions if each.call.name == call.name]
        if call.name in toolbox.runnable:
            action = self._run(call)
            examples = [action]
        # After a simulated write, a real result would know nothing of the change, and serves only as the example.
        if action is None or written.simulated:
            has_failed = any(each.failed for each in written.actions)
            fails = (beat.fails and call.name == self._scenario.tool and not has_failed) or any(
                each.failed for each in examples if each.call == call and action is None
            )
            schema = toolbox.output_schemas.get(call.name)
            tool = toolbox.tools[call.name]
            action = yield from simulated(tool, call, written.actions, examples, schema, fails, self._scenario.seed)
            if action is None:
                raise Rejected(Fault(NO_RESULT, f"the teacher gave no result for {call.name}"))
            written.simulated.append(len(written.actions))
        written.actions.append(action)
        return action

    def _run(self, call: Call) -> Action:
        try:
            return self._state.run(call)
        except ToolsDown:
            raise
        except ToolsBroke as broke:
            raise Rejected(Fault(NO_RESULT, str(broke))) from None

    def _check_wanted(self) -> None:
        """The user was to say these values in other words, so a call with them shows that the words were understood."""
        for wanted in self._scenario.wanted:
            calls = [call for turn in self._turns for call in turn.calls if call.name == wanted.name]
            for name, value in wanted.arguments.items() if calls else ():
                if all(value != each for call in calls for _, each in fields(call.arguments.get(name))):
                    raise Rejected(Fault(OFF_SCENARIO, f"the scenario has {name}={value}, and no call does"))
