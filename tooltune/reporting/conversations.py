"""Conversations for the report, line by line, with the words or the call that failed marked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tooltune.envs.journal import episode_from_row
from tooltune.envs.rollout import Episode
from tooltune.envs.verdicts import Mistake
from tooltune.trace import Json, Turn
from tooltune.utils.files import dumps, read_journal

# Of one result. The whole is in episodes.jsonl.
_SHOWN_CHARACTERS = 400
# Of one evaluation, so that the page stays small.
_MOST_PASSED = 200


@dataclass(frozen=True)
class Line:
    """One line of a transcript, in three parts. The middle one is marked."""

    turn: int
    before: str
    marked: str = ""
    after: str = ""


def transcript(turns: Sequence[Turn], mistake: Mistake | None = None) -> list[Line]:
    return [
        line
        for place, turn in enumerate(turns)
        if turn.role != "system"
        for line in _lines(place, turn, mistake if mistake and mistake.turn == place else None)
    ]


def as_text(turns: Sequence[Turn]) -> str:
    return "\n".join(line.before for line in transcript(turns))


def _lines(place: int, turn: Turn, mistake: Mistake | None) -> Iterator[Line]:
    if turn.role == "tool":
        cut = "…" if len(turn.content) > _SHOWN_CHARACTERS else ""
        yield Line(place, f"  result: {turn.content[:_SHOWN_CHARACTERS]}{cut}")
        return
    if turn.content or not turn.calls:
        words = turn.content or "(no call)"
        if mistake and mistake.call is None:
            before, marked, after = words.partition(
                mistake.words if mistake.words and mistake.words in words else words
            )
            yield Line(place, f"{turn.role}: {before}", marked, after)
        else:
            yield Line(place, f"{turn.role}: {words}")
    for number, call in enumerate(turn.calls):
        text = f"{call.name}({dumps(call.arguments)})"
        is_wrong = mistake and not mistake.words and mistake.call in (None, number)
        yield Line(place, "  call: ", text) if is_wrong else Line(place, f"  call: {text}")


def listed_items(folder: Path) -> list[Json]:
    """An evaluation's failures, and then the conversations that passed. A conversation's row has `lines`."""
    episodes = {episode.key: episode for episode in map(episode_from_row, read_journal(folder / "episodes.jsonl"))}
    rows = read_journal(folder / "failures.jsonl")
    for row in rows:
        if episode := episodes.get((row["id"], row.get("attempt", 0))):
            row["lines"] = transcript(episode.trace.turns, episode.verdict.mistake)
    passed = [episode for episode in episodes.values() if episode.verdict.strict]
    return rows + [_passed_row(episode) for episode in passed[:_MOST_PASSED]]


def _passed_row(episode: Episode) -> Json:
    row = {"error": "passed", "question": episode.trace.query, "expected": "", "lines": transcript(episode.trace.turns)}
    return episode.verdict.to_json() | row


def broken_rules(rows: Sequence[Json]) -> dict[str, list[tuple[str, int]]]:
    """For each rule, most often broken first, the items and turns that break it."""
    found = [(each["rule"], row["id"], each["turn"]) for row in rows for each in row.get("violations", ())]
    order = Counter(rule for rule, _, _ in found).most_common()
    return {rule: [(item, turn) for broken, item, turn in found if broken == rule] for rule, _ in order}
