"""The simulated user of a scenario, played by the teacher."""

from collections.abc import Sequence

from tooltune.datagen.synthesis.scenarios import Beat, Scenario, in_words
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.teacher import ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import TEXT, YES_OR_NO, object_of
from tooltune.envs.scorers.judge import rules_of
from tooltune.inference.request import Sampling
from tooltune.trace import Json, Turn
from tooltune.utils.files import dumps

_ROLE = (
    "You play a user who writes to an assistant, to test it. You are never the assistant. Write one short message at "
    "a time, in everyday words, about one thing. A user knows nothing of tools, and never names them.\n\n"
    "What the assistant was told: {system}\n\nWhat it can do:\n{tools}"
)
_SAY = '{instruction} Reply with JSON: {{"message": "what you write"}}.'
_ANSWER = (
    "Does the assistant ask you for a value, a choice or a confirmation that your request needs? If so, give just "
    "that, and agree to what you wanted. An offer of more help does not count. "
    'Reply with JSON: {"asks": true or false, "message": "what you write"}.'
)
_TEMPERATURE = 0.7
_NEW_TOKENS = 300


class ScenarioUser:
    def __init__(self, setting: Setting, scenario: Scenario) -> None:
        self._setting = setting
        self._scenario = scenario

    def say(self, beat: Beat, turns: Sequence[Turn]) -> Asking[str]:
        """The message that begins a beat, or nothing if the teacher gave none."""
        found = yield from self._ask(_SAY.format(instruction=beat.instruction), object_of(message=TEXT), beat, turns)
        return found["message"].strip() if found else ""

    def answer(self, beat: Beat, turns: Sequence[Turn]) -> Asking[str]:
        """The reply to the assistant's last words, or nothing if they need none."""
        found = yield from self._ask(_ANSWER, object_of(asks=YES_OR_NO, message=TEXT), beat, turns)
        return found["message"].strip() if found and found["asks"] else ""

    def _ask(self, instruction: str, schema: Json, beat: Beat, turns: Sequence[Turn]) -> Asking[Json | None]:
        setting, scenario = self._setting, self._scenario
        spoken = [turn for turn in turns if turn.role in ("user", "assistant")]
        parts = [scenario.manner]
        # A small teacher would copy them, with their values, in place of what the beat asks for.
        would_copy = setting.assistant.uses_menu and (spoken or beat.hides_values or beat.not_yet)
        if scenario.real_messages and not would_copy:
            parts.append(f"Real users wrote these, with other values: {dumps(scenario.real_messages)}")
        parts.append(f"Your goal: {beat.goal or scenario.goal}")
        values = beat.values if beat.goal else scenario.values
        if values and not beat.hides_values:
            parts.append("\n".join(["What you know:", *(f"- {line}" for line in values)]))
        if spoken:
            parts.append("\n".join(["So far:", *(_line(turn) for turn in spoken if turn.content)]))
        if setting.language.drafts:
            parts.append(f"Write in {setting.language.drafts}, but spell names and ids as they are given.")
        elif setting.seeds.messages:
            parts.append("Write in the language of the real users.")
        # A user who has read the rules speaks of them.
        rules = {rule.text for rule in setting.rules}
        known = " ".join(each for each in rules_of([Turn("system", setting.system)]) if each not in rules)
        tools = "\n".join(f"- {in_words(tool)}: {dumps(tool.description)}" for tool in setting.tools)
        role = _ROLE.format(system=dumps(known), tools=tools)
        sampling = Sampling(_NEW_TOKENS, _TEMPERATURE, seed=scenario.seed)
        return ask_for_json(role, "\n\n".join([*parts, instruction]), schema, sampling)


def _line(turn: Turn) -> str:
    return f"{'You' if turn.role == 'user' else 'Assistant'}: {dumps(turn.content)}"
