"""The rollout, against an environment of several steps."""

from contextlib import nullcontext
from dataclasses import asdict
from functools import partial

import pytest

from tests import tiny
from tooltune.envs.environment import Task
from tooltune.envs.journal import Journal
from tooltune.envs.resumable import ResumableRollout
from tooltune.envs.rollout import Ending, Prompting, replay, rollout
from tooltune.envs.verdicts import Verdict
from tooltune.errors import Stopped
from tooltune.inference.request import Sampling
from tooltune.ranks import Ranks
from tooltune.trace import Call, Reply, Turn


class Countdown:
    """Each call gives the next number down. It is right to answer in words at 0."""

    tools = (tiny.tool("down"),)

    def __init__(self, start):
        self.name = f"from-{start}"
        self.left = start
        self.right = False

    def start(self):
        return (Turn("user", str(self.left)),)

    def step(self, reply):
        if reply.calls is None:
            return (Turn("user", "Again."),)
        if not reply.calls:
            self.right = self.left == 0
            return None
        self.left -= 1
        return (Turn("tool", str(self.left)),)

    def verdict(self):
        return Verdict(self.name, "countdown", self.right, self.right, None if self.right else "wrong value")

    def close(self):
        self.left = None


def countdowns(*starts):
    return [Task(f"from-{start}", partial(Countdown, start)) for start in starts]


class Counting:
    """Plays it right, and answers a batch in reverse. `odd` maps the last turn's text to another reply."""

    collective = False

    def __init__(self, **odd):
        self.odd = odd
        self.batches = []
        self.opened = 0

    def open(self):
        self.opened += 1
        return nullcontext(self)

    def replies(self, requests):
        self.batches.append(requests)
        for index in reversed(range(len(requests))):
            last = requests[index].turns[-1].content
            usual = Reply("done", (), "Done.") if last == "0" else Reply("call", (Call("down", {}),))
            yield index, self.odd.get(f"at_{last}", usual)


class ReplayJournal(Journal):
    def to_row(self, episode):
        return {"id": episode.trace.id, "attempt": episode.attempt, "replies": list(map(asdict, episode.replies))}

    def from_row(self, task, row):
        replies = []
        for reply in row["replies"]:
            calls = None if reply["calls"] is None else tuple(Call(**call) for call in reply["calls"])
            replies.append(Reply(**reply | {"calls": calls}))
        return replay(task, row["attempt"], 9, replies)


def test_episodes_go_in_lock_step_and_see_their_own_history():
    policy = Counting()
    episodes = list(rollout(policy, countdowns(2, 0, 1), attempts=1, max_steps=9))
    assert [len(batch) for batch in policy.batches] == [3, 2, 1]
    assert [episode.trace.id for episode in episodes] == ["from-0", "from-1", "from-2"]
    assert all(episode.verdict.strict and episode.ending is Ending.DONE for episode in episodes)
    longest = episodes[-1].trace
    assert [turn.content for turn in longest.turns] == ["2", "", "1", "", "0", "Done."]
    assert policy.batches[-1][0].turns == longest.turns[:-1]


def test_an_episode_ends_at_the_step_limit_or_when_the_policy_fails():
    policy = Counting(at_7=Reply("down", None, status="failed"))
    episodes = rollout(policy, countdowns(1, 5, 8), attempts=1, max_steps=3)
    assert {episode.trace.id: (episode.ending, len(episode.replies)) for episode in episodes} == {
        "from-1": (Ending.DONE, 2),
        "from-5": (Ending.STEP_LIMIT, 3),
        "from-8": (Ending.FAILED, 2),
    }


def test_a_reply_that_does_not_parse_stays_in_the_history_and_is_no_target():
    (episode,) = rollout(Counting(at_1=Reply("[{", None)), countdowns(1), attempts=1, max_steps=9)
    assert episode.trace.turns[1] == Turn("assistant", "[{", weight=0)
    assert episode.trace.targets == [3, 5]


def test_each_attempt_has_a_fresh_environment_and_seeds_that_no_other_task_changes():
    def seeds(tasks):
        policy = Counting()
        episodes = list(rollout(policy, tasks, 3, 9, Prompting(Sampling(temperature=1, seed=7))))
        assert all(episode.verdict.strict for episode in episodes) and len(episodes) == 3 * len(tasks)
        return [
            request.sampling.seed for batch in policy.batches for request in batch if request.turns[0].content == "1"
        ]

    alone = seeds(countdowns(1))
    assert len(set(alone)) == 6 and seeds(countdowns(2, 1)) == alone


def test_a_stopped_rollout_goes_on_with_only_what_is_missing(tmp_path, monkeypatch):
    ranks = Ranks()
    journal = ReplayJournal(tmp_path / "episodes.jsonl")
    tasks = countdowns(3, 0, 1)

    def run(policy):
        return ResumableRollout(ranks, 2, 9, Prompting(), batch_size=4).run(policy, tasks, journal, "Counting")

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(ranks, "stop_requested", lambda: len(tiny.read(journal.path)) == 3)
        run(Counting())
    with journal.path.open("a") as file:
        file.write('{"id": "from-1", "attem')

    failing = Counting(at_2=Reply("down", None, status="failed"))
    assert [episode.ending for episode in run(failing)].count(Ending.FAILED) == 2
    assert len(failing.batches[0]) == 3

    mended = Counting()
    episodes = run(mended)
    assert len(mended.batches[0]) == 2
    assert episodes == sorted(rollout(Counting(), tasks, 2, 9), key=lambda each: (each.trace.id != "from-3", each.key))

    unused = Counting()
    assert run(unused) == episodes and not unused.opened
