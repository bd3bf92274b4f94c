"""Who plays the user in a task: the reference's own lines, or those and a model that answers further questions."""

from collections import deque

from tooltune.envs.environment import USER, Ask, Asking
from tooltune.envs.reference import UserTurn, user_turns
from tooltune.inference.request import Request, Sampling
from tooltune.trace import Reply, Trace, Turn

# How many questions the simulated user answers in one of the reference's turns.
MOST_QUESTIONS = 2
# Enough for a model that reasons first.
_NEW_TOKENS = 1024
_ROLE = (
    "You play a customer who is talking to an assistant. All that you want and know is in these messages of yours:"
    "\n\n{goal}\n\nAnswer the assistant's last question in one short sentence, in the language of your messages. Give "
    "only what it asks for. If it asks whether to do what you want, agree. If your messages do not hold the answer, "
    "say that you have no preference or do not know. Invent nothing, and ask for nothing new."
)


class ScriptedUser:
    """Says the reference's lines in their order, whatever the model asks."""

    def __init__(self, trace: Trace) -> None:
        self._waiting = deque(user_turns(trace))

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    @property
    def takes_questions(self) -> bool:
        return False

    def next_turn(self) -> UserTurn:
        return self._waiting.popleft()

    def answer(self, conversation: list[Turn]) -> Asking[Reply]:
        """Only if it `takes_questions`. The conversation ends with the question."""
        raise NotImplementedError


class SimulatedUser(ScriptedUser):
    """Also answers questions that the reference did not ask. It knows what the user has said up to this turn's end.

    Later lines are kept from it, since they may ask for more, or agree to what the model has not yet proposed.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._said: list[str] = []
        self._questions_left = 0

    @property
    def takes_questions(self) -> bool:
        return self._questions_left > 0

    def next_turn(self) -> UserTurn:
        turn = super().next_turn()
        self._said += [each.content for each in turn.given if each.role == "user"]
        self._questions_left = MOST_QUESTIONS
        return turn

    def answer(self, conversation: list[Turn]) -> Asking[Reply]:
        self._questions_left -= 1
        goal = "\n".join(f"- {line}" for line in self._said)
        spoken = [turn for turn in conversation if turn.role in ("user", "assistant") and turn.has_words]
        dialogue = "\n".join(f"{'You' if turn.role == 'user' else 'Assistant'}: {turn.content}" for turn in spoken)
        turns = (Turn("system", _ROLE.format(goal=goal)), Turn("user", f"{dialogue}\n\nWhat do you say next?"))
        return (yield Ask(USER, Request((), turns, sampling=Sampling(_NEW_TOKENS))))
