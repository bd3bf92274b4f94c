"""`data.replay`: examples of general tool use that keep the starting model from forgetting.

With `auto`, their replies are known by construction and the losses on them are KL and the margin. With a share, they
are the model's own checked replies, under cross entropy.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from os.path import commonprefix

import numpy as np

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.synth.probes import lacking_a_value, mismatches
from tooltune.data_prep.synth.rehearsal import NO_FIT, OFF_TOPIC, answered_rounds, rehearsals, round_of
from tooltune.envs.conversation import Conversation
from tooltune.envs.environment import Task
from tooltune.envs.journal import EpisodeJournal
from tooltune.envs.resumable import ResumableRollout
from tooltune.envs.rollout import Episode, Prompting
from tooltune.evaluation.conventions import MISSING_ARGUMENT, SMALL_TALK, THANKS, answered_by_a_call
from tooltune.inference.request import PolicySource, Sampling
from tooltune.trace import Trace
from tooltune.training.data.datum import Datum, Example, datums_of
from tooltune.training.data.decisions import reply_starts
from tooltune.training.data.encode import Encoding, encode_traces
from tooltune.training.job import Job
from tooltune.training.null_space import Decisions
from tooltune.utils.files import write_jsonl

log = logging.getLogger(__name__)

FILE = "replay.jsonl"
# Requests made for each example that is wanted, since the model gets some of them wrong.
_ASKED_FOR_EACH = 1.5
NEW_TOKENS = 160
_ENDS_OF_IDS = {THANKS: "thanks", SMALL_TALK: "small_talk", MISSING_ARGUMENT: "missing"}
_OVER_OWN_TOOLS = (_ENDS_OF_IDS[THANKS], _ENDS_OF_IDS[SMALL_TALK], OFF_TOPIC)
# A round is about eight requests over one tool list.
_TRACES_FOR_A_ROUND = 32
_USES_OF_A_ROUND = 2
_MOST_ROUNDS = 256
GENERAL_ROUNDS = 4


def rounds_per_update(traces_per_update: int) -> int:
    return math.ceil(traces_per_update / _TRACES_FOR_A_ROUND)


def rounds_wanted(uses: int) -> int:
    return min(math.ceil(uses / _USES_OF_A_ROUND), _MOST_ROUNDS)


def known_replay(job: Job, own: Sequence[Trace], rounds: int, encoding: Encoding) -> list[Example]:
    """One example for each round. They are kept in the run, so that a resumed run trains on the same ones."""
    file = job.run.path / FILE
    if not file.exists():
        left_out = _contradicted(own)
        if not any(trace.ends_with_answer for trace in own) or set(left_out) == set(_ENDS_OF_IDS.values()):
            left_out += (OFF_TOPIC,)
        made = [trace for traces in islice(answered_rounds(own, job.setup.args.seed), rounds) for trace in traces]
        thinks = job.setup.target.name == "hybrid"
        kept = [trace if thinks else _without_thought(trace) for trace in made if not trace.id.endswith(left_out)]
        write_jsonl(file, (trace.to_json() for trace in kept))
    encoded = _encoded(tasks_at(str(file), None), encoding)
    job.run.record.replayed = len(encoded)
    opening = _call_opening(encoded)
    return [_as_round(list(members), opening) for _, members in groupby(encoded, key=lambda pair: round_of(pair[0]))]


def call_opening(job: Job, encoding: Encoding) -> list[int]:
    """The tokens that make a reply a call in this format. There are none in `hybrid`, which decides in its thought."""
    return [] if job.setup.target.name == "hybrid" else _call_opening(_encoded(_general_rounds(job)[0], encoding))


def _general_rounds(job: Job) -> list[list[Trace]]:
    rounds = islice(answered_rounds([], job.setup.args.seed), GENERAL_ROUNDS)
    return [list(map(_without_thought, traces)) for traces in rounds]


def general_decisions(job: Job, opening: list[int], encoding: Encoding) -> Decisions | None:
    """A few rounds over invented tools alone, each as one conversation, which has many decisions in few tokens."""
    rounds = _general_rounds(job)
    joined = [replace(traces[0], turns=tuple(turn for trace in traces for turn in trace.turns)) for traces in rounds]
    conversations = datums_of(example for _, example in _encoded(joined, encoding))
    if not (conversations and opening):
        return None
    return Decisions([_labelled_at(len(opening) - 1, datum) for datum in conversations], opening[-1])


def calibration_probes(
    job: Job, own: Sequence[Trace], opening: list[int], encoding: Encoding
) -> dict[str, list[Datum]]:
    """The decision to call on requests that need none, by their kind."""
    kinds = {"that no tool fits": mismatches(job.setup.args.seed)}
    if MISSING_ARGUMENT not in answered_by_a_call(own):
        kinds["that lack a value"] = lacking_a_value()
    return {
        kind: [_decision(trace, example.datums[-1], opening) for trace, example in encoded]
        for kind, traces in kinds.items()
        if (encoded := _encoded(list(traces), encoding))
    }


def left_to_calibration(rounds: Sequence[Example]) -> list[Example]:
    """Takes the margin off the invented tools: it holds those tools alone, and so hides the rise from the probes."""
    return [
        replace(each, datums=[replace(datum, is_calibrated=not datum.must_be_sure) for datum in each.datums])
        for each in rounds
    ]


def _labelled_at(place: int, datum: Datum) -> Datum:
    """With a label only at this place in each reply."""
    return Datum(datum.ids, np.isin(np.arange(len(datum.ids)), reply_starts(datum) + place))


def _encoded(traces: list[Trace], encoding: Encoding) -> list[tuple[Trace, Example]]:
    both = zip(traces, encode_traces(traces, encoding), strict=True)
    return [(trace, example) for trace, example in both if example]


def _without_thought(trace: Trace) -> Trace:
    return replace(trace, turns=(*trace.turns[:-1], replace(trace.turns[-1], thought="")))


def _call_opening(encoded: Sequence[tuple[Trace, Example]]) -> list[int]:
    """The tokens that start every call, up to the first that starts no other reply.

    It is empty where a thought comes first, since no one token then makes the decision.
    """
    calls = [example.datums[-1].labels.tolist() for trace, example in encoded if trace.turns[-1].calls]
    words = [example.datums[-1].labels.tolist() for trace, example in encoded if not trace.turns[-1].calls]
    shared = list(commonprefix(calls))
    size = 1 + max((len(commonprefix([shared, each])) for each in words), default=0)
    return shared[:size] if size <= len(shared) else []


def _as_round(members: Sequence[tuple[Trace, Example]], opening: list[int]) -> Example:
    datums = [datum for _, example in members for datum in example.datums]
    if opening:
        datums += [_decision(trace, example.datums[-1], opening) for trace, example in members]
    without_cross_entropy = [replace(datum, weights=np.zeros(len(datum.labels), np.float32)) for datum in datums]
    return Example(without_cross_entropy, row_tokens=sum(example.row_tokens for _, example in members))


def _decision(trace: Trace, reply: Datum, opening: list[int]) -> Datum:
    """The reply's prompt, and the start of a call. It shares that prompt in the tree, so it costs no tokens."""
    ids = np.concatenate([reply.ids[: reply.labelled.argmax()], opening], dtype=reply.ids.dtype, casting="unsafe")
    labelled = np.arange(len(ids)) == len(ids) - 1
    return Datum(
        ids, labelled, should_call=bool(trace.turns[-1].calls), must_be_sure=trace.id.endswith(_OVER_OWN_TOOLS)
    )


def examples_wanted(own_traces: int, share: float) -> int:
    return max(1, round(own_traces * share / (1 - share)))


def replay_traces(job: Job, source: PolicySource, own: Sequence[Trace], wanted: int, asking: EvalConfig) -> list[Trace]:
    """They are made once and kept in the run, so that a resumed run trains on the same ones."""
    file = job.run.path / FILE
    if not job.ranks.once(file.exists):
        asked = list(islice(_requests(own, job.setup.args.seed), round(wanted * _ASKED_FOR_EACH)))
        journal = EpisodeJournal(job.run.path / "replay.episodes.jsonl")
        tasks = [Task(trace.id, partial(Conversation, trace.id, trace)) for trace in asked]
        rollout = ResumableRollout(job.ranks, 1, 1, Prompting(Sampling(asking.max_new_tokens)), asking.batch_size)
        episodes = rollout.run(source, tasks, journal, "Rehearsing for replay")
        examples = list(_examples(asked, episodes))[:wanted]
        _tell(episodes, examples, wanted)
        job.ranks.once(lambda: write_jsonl(file, (trace.to_json() for trace in examples)))
    return job.ranks.once(lambda: tasks_at(str(file), None) if file.stat().st_size else [])


def _contradicted(own: Sequence[Trace]) -> tuple[str, ...]:
    """The kinds that would teach words where the user's data teaches a call."""
    return tuple(_ENDS_OF_IDS[kind] for kind in answered_by_a_call(own))


def _requests(own: Sequence[Trace], seed: int) -> Iterator[Trace]:
    left_out = _contradicted(own)
    return (trace for trace in rehearsals(own, seed) if not trace.id.endswith(left_out))


def _examples(asked: Sequence[Trace], episodes: Sequence[Episode]) -> Iterator[Trace]:
    """The right replies, and a refusal in place of each call where no tool fits.

    Fine-tuning raises false calls, so where the base model called a tool wrongly, replay a refusal.
    """
    pairs = list(zip(asked, episodes, strict=True))
    refused = [episode for trace, episode in pairs if trace.id.endswith(NO_FIT) and episode.verdict.strict]
    refusals = Counter(episode.trace.turns[-1].content for episode in refused)
    # One that it gave more than once does not speak of any one request.
    usual_refusal = next((words for words, count in refusals.most_common(1) if count > 1), "")
    for trace, episode in pairs:
        *history, known = trace.turns
        if episode.verdict.strict:
            reply = episode.trace.turns[len(history)]
            yield replace(trace, turns=(*history, replace(reply, thought=reply.thought or known.thought)))
        elif trace.id.endswith(NO_FIT) and episode.verdict.error == "extra call":
            yield replace(trace, id=f"{trace.id}_mended", turns=(*history, replace(known, content=usual_refusal)))


def _tell(episodes: Sequence[Episode], examples: Sequence[Trace], wanted: int) -> None:
    right = sum(episode.verdict.strict for episode in episodes)
    kinds = Counter(trace.id.rpartition("-")[2] for trace in examples)
    listed = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in kinds.most_common()) or "none"
    log.info("The starting model got %d of %d requests right. Replayed: %s.", right, len(episodes), listed)
    if len(examples) < wanted:
        log.warning("data.replay asks for %d examples, and there are only %d.", wanted, len(examples))
