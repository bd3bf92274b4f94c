"""Rejection sampling: from the attempts at a task, the successes, and a preference pair for each mistake."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tooltune.envs.rollout import Episode
from tooltune.envs.toolbox import NOT_RECORDED
from tooltune.envs.verdicts import UNTRUE_ANSWER
from tooltune.trace import Trace, Turn

# Such a failure has no reply that could be written as the rejected side.
_NO_REPLY = {"format", "cut off", "failed", "too long", "tool failure"}


@dataclass
class SampledData:
    """`left_out` counts the attempts that gave nothing, by reason."""

    successes: list[Trace] = field(default_factory=list)
    pairs: list[Trace] = field(default_factory=list)
    chosen_from: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, task: Trace, attempts: Sequence[Episode]) -> None:
        passed = [episode for episode in attempts if episode.verdict.strict]
        seen: set[str] = set()
        for episode in attempts:
            found = self._success(episode) if episode.verdict.strict else self._pair(episode, passed)
            if found is None:
                continue
            trace, source = found
            if (key := repr((trace.turns, trace.rejected))) in seen:
                self.left_out["the same as an earlier attempt"] += 1
                continue
            seen.add(key)
            trace = replace(task, id=f"{task.id}/{episode.attempt}", turns=trace.turns, rejected=trace.rejected)
            if trace.rejected:
                self.pairs.append(trace)
                self.chosen_from[source] += 1
            else:
                self.successes.append(trace)

    def _success(self, episode: Episode) -> tuple[Trace, str] | None:
        return (episode.trace, "") if self._is_real(episode.trace.turns) else None

    def _pair(self, failed: Episode, passed: Sequence[Episode]) -> tuple[Trace, str] | None:
        """The pair, and where its chosen side comes from."""
        mistake = failed.verdict.mistake
        if mistake is None or mistake.kind in _NO_REPLY:
            self.left_out[mistake.kind if mistake else str(failed.verdict.error)] += 1
            return None
        history = failed.trace.turns[: mistake.turn]
        rejected = failed.trace.turns[mistake.turn]
        if not self._is_real(history):
            return None
        options = [(each.trace.turns[mistake.turn], "a success") for each in passed if _continues(each.trace, history)]
        options += [(mistake.instead, "the reference")] if mistake.instead else []
        for chosen, source in options:
            if _differ(chosen, rejected) or (mistake.kind == UNTRUE_ANSWER and chosen.content != rejected.content):
                return replace(failed.trace, turns=(*history, chosen), rejected=rejected), source
        self.left_out["no better step is known"] += 1
        return None

    def _is_real(self, turns: Sequence[Turn]) -> bool:
        """An error that only says that a call was not recorded is one that the real tool would never give."""
        if any(turn.role == "tool" and turn.content.endswith(NOT_RECORDED) for turn in turns):
            self.left_out["a read-only call has no recorded result"] += 1
            return False
        return True


def _said(turns: Sequence[Turn]) -> list[object]:
    return [(turn.role, turn.content, turn.calls) for turn in turns]


def _continues(trace: Trace, history: Sequence[Turn]) -> bool:
    return len(trace.turns) > len(history) and _said(trace.turns[: len(history)]) == _said(history)


def _differ(chosen: Turn, rejected: Turn) -> bool:
    """In what they do. A thought or a remark beside the same calls is no difference to learn."""
    # Python takes true for 1, and no tool does.
    flags = [len(re.findall(r"\b(?:True|False)\b", repr(turn.calls))) for turn in (chosen, rejected)]
    if flags[0] != flags[1]:
        return True
    return chosen.calls != rejected.calls or (not chosen.calls and chosen.has_words != rejected.has_words)
