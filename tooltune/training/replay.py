"""`data.replay`: the starting model's own right replies, as examples that keep it from forgetting."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.synth.rehearsal import rehearsals
from tooltune.files import write_jsonl
from tooltune.generation.request import PolicySource, Sampling
from tooltune.rollouts.conversation import Conversation
from tooltune.rollouts.environments import Task
from tooltune.rollouts.journal import EpisodeJournal
from tooltune.rollouts.loop import Episode, Prompting
from tooltune.rollouts.resumable import ResumableRollout
from tooltune.trace import Trace
from tooltune.training.job import Job

log = logging.getLogger(__name__)

FILE = "replay.jsonl"
# Requests made for each example that is wanted, since the model gets some of them wrong.
_ASKED_FOR_EACH = 1.5
_NEW_TOKENS = 160


def examples_wanted(own_traces: int, share: float) -> int:
    return max(1, round(own_traces * share / (1 - share)))


def replay_traces(job: Job, source: PolicySource, own: Sequence[Trace], wanted: int, batch_size: int) -> list[Trace]:
    """They are made once and kept in the run, so that a resumed run trains on the same ones."""
    file = job.run.path / FILE
    if not job.ranks.once(file.exists):
        asked = list(islice(rehearsals(own, job.setup.args.seed), round(wanted * _ASKED_FOR_EACH)))
        journal = EpisodeJournal(job.run.path / "replay.episodes.jsonl")
        tasks = [Task(trace.id, partial(Conversation, trace.id, trace, None)) for trace in asked]
        rollout = ResumableRollout(job.ranks, 1, 1, Prompting(Sampling(_NEW_TOKENS)), batch_size)
        episodes = rollout.run(source, tasks, journal, "Rehearsing for replay")
        right = list(_right_replies(asked, episodes))
        _tell(len(asked), right, wanted)
        job.ranks.once(lambda: write_jsonl(file, (trace.to_json() for trace in right[:wanted])))
    return job.ranks.once(lambda: tasks_at(str(file), None) if file.stat().st_size else [])


def _right_replies(asked: Sequence[Trace], episodes: Sequence[Episode]) -> Iterator[Trace]:
    for trace, episode in zip(asked, episodes, strict=True):
        *history, known = trace.turns
        if episode.verdict.strict:
            reply = episode.trace.turns[len(history)]
            yield replace(trace, turns=(*history, replace(reply, thought=reply.thought or known.thought)))


def _tell(asked: int, right: Sequence[Trace], wanted: int) -> None:
    kinds = Counter(trace.id.rpartition("-")[2] for trace in right[:wanted])
    listed = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in kinds.most_common()) or "none"
    log.info("The starting model got %d of %d requests right. Replayed: %s.", len(right), asked, listed)
    if len(right) < wanted:
        log.warning("data.replay asks for %d examples, and there are only %d.", wanted, len(right))
