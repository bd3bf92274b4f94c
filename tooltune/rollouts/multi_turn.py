"""A multi-turn item of BFCL as an environment."""

from dataclasses import replace

from tooltune.scoring.items import Verdict, unusable_step
from tooltune.scoring.multi_turn import MultiTurnItem, Referee
from tooltune.trace import Reply, Turn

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
        if not reply.calls:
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
