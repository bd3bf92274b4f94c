"""A rollout that the ranks share, that is saved as it goes, and that goes on after a stop."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from tooltune.envs.environment import Task
from tooltune.envs.journal import Journal
from tooltune.envs.rollout import AttemptKey, Episode, Prompting, rollout
from tooltune.errors import Stopped
from tooltune.inference.request import Policy, PolicySource
from tooltune.ranks import Ranks
from tooltune.utils import progress

# Also on a GPU, since each episode may hold a session with the tools.
_EPISODES = 32


@dataclass(frozen=True)
class ResumableRollout:
    """With several ranks, each ends `batch_size` episodes before they meet to save them."""

    ranks: Ranks
    attempts: int
    max_steps: int
    prompting: Prompting
    batch_size: int | None
    # Whether attempts would disturb each other. One rank then makes them all, one after the other.
    takes_turns: bool = False
    # The policies that environments may ask, by name.
    others: Mapping[str, Policy] | None = None

    def run(self, source: PolicySource, tasks: Sequence[Task], journal: Journal, title: str) -> list[Episode]:
        """Every episode, saved or new, in the order of the tasks. Raises `Stopped` after a signal."""
        ranks = self.ranks
        episodes = {episode.key: episode for episode in ranks.once(lambda: journal.reopen(tasks))}
        wanted = [(task.id, number) for task in tasks for number in range(self.attempts)]
        missing = [key for key in wanted if key not in episodes]
        unfinished = {task_id for task_id, _ in missing}
        todo = [task for task in tasks if task.id in unfinished]
        # Whole tasks are dealt out, because the attempts at one share their prompt.
        mine = todo if source.collective else todo[ranks.rank :: ranks.size]
        if self.takes_turns:
            mine = todo if ranks.main else []

        with closing(self._play(source, mine, set(episodes))) as own_episodes:
            new = self._saved(own_episodes, journal, source.collective)
            for episode in progress.shown(new, title, "items", len(missing)) if ranks.main else new:
                episodes[episode.key] = episode

        in_order = [episodes[key] for key in wanted]
        spare = [episode for episode in episodes.values() if episode.attempt >= self.attempts]  # From a larger run.
        ranks.once(lambda: journal.rewrite(in_order + spare))
        return in_order

    def _play(
        self, source: PolicySource, tasks: Sequence[Task], saved: set[AttemptKey]
    ) -> Generator[Episode, None, None]:
        if not tasks:
            return
        with source.open() as policy:
            # Single steps hold nothing, and the policy batches them best if it sees them all.
            at_once = (self.batch_size or _EPISODES) if self.max_steps > 1 else None
            at_once = 1 if self.takes_turns else at_once
            yield from rollout(
                policy, tasks, self.attempts, self.max_steps, self.prompting, saved, at_once, self.others
            )

    def _saved(self, own_episodes: Iterator[Episode], journal: Journal, collective: bool) -> Iterator[Episode]:
        """The new episodes of all ranks, each once it is in the journal."""
        while ended := self._meet(own_episodes, collective):
            self.ranks.once(lambda: journal.append(ended))
            yield from ended
            if self.ranks.stop_requested():
                raise Stopped("Stopped while scoring.")

    def _meet(self, own_episodes: Iterator[Episode], collective: bool) -> list[Episode]:
        """The next episodes of all ranks. A rank with none left still comes, until all are through."""
        count = 1 if self.ranks.size == 1 or self.takes_turns else self.batch_size or _EPISODES
        mine = self.ranks.each(lambda: list(islice(own_episodes, count)))
        if collective:
            return mine
        return [episode for part in self.ranks.gather(mine) for episode in part]
