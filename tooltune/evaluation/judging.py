"""`eval.judge`: where the judge runs, the test that it must pass, and its verdicts on episodes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tooltune.config import EndpointConfig, EvalConfig, ModelConfig
from tooltune.envs.rollout import Episode
from tooltune.envs.saved_replies import SavedReplies
from tooltune.envs.scorers.judge import ANSWERS, RULES, Question, questions_on
from tooltune.envs.scorers.known_cases import KNOWN_CASES, misjudged_subjects
from tooltune.errors import RunError, UsageError
from tooltune.inference import adapters
from tooltune.inference.request import PolicySource
from tooltune.store.journal import KeyedJournal
from tooltune.trace import Reply
from tooltune.utils import progress

log = logging.getLogger(__name__)


class Judge:
    """The model of `eval.judge`. Its replies are saved in the folder of the evaluations, which share them."""

    def __init__(self, config: EvalConfig) -> None:
        assert config.judge
        self._config = config
        self._model = config.judge
        self.name = adapters.public_name(self._model)

    def replies(self, folder: Path, role: str) -> SavedReplies:
        journal = KeyedJournal(folder / f"{role}.jsonl")
        return SavedReplies(f"{self._model} {self._config.judge_url}", self._source, journal)

    def trusted_on(self, folder: Path) -> list[str]:
        """The subjects, of "answers" and "rules", whose known cases it gets right."""
        replies = self._ask([question for question, _ in KNOWN_CASES], folder, "Testing the judge")
        misjudged = misjudged_subjects(replies)
        trusted = [subject for subject in (ANSWERS, RULES) if subject not in misjudged]
        if not trusted and self._config.user != "simulated":
            raise UsageError(f"{self.name} misjudged known cases of answers and rules. Name a stronger eval.judge.")
        for subject in sorted(misjudged):
            log.warning("%s misjudged a known case of %s, so it does not judge %s.", self.name, subject, subject)
        return trusted

    def judged(self, episodes: Sequence[Episode], subjects: Sequence[str], folder: Path) -> list[Episode]:
        """The episodes with what the judge finds. It can fail one that has passed, and never the reverse."""
        asked = [
            (number, question)
            for number, episode in enumerate(episodes)
            for question in questions_on(episode)
            if question.subject in subjects
        ]
        replies = self._ask([question for _, question in asked], folder, "Judging")
        verdicts = [episode.verdict for episode in episodes]
        for (number, question), reply in zip(asked, replies, strict=True):
            unread = replace(verdicts[number], unjudged=True)
            verdicts[number] = question.applied(verdicts[number], reply) or unread
        if count := sum(verdict.unjudged for verdict in verdicts):
            log.warning("The judge gave no verdict on %d attempts, which are scored without it.", count)
        return [replace(episode, verdict=verdict) for episode, verdict in zip(episodes, verdicts, strict=True)]

    def release(self) -> None:
        """Lets go of a local model, whose memory training may need."""
        vars(self).pop("_source", None)

    def _ask(self, questions: Sequence[Question], folder: Path, title: str) -> list[Reply]:
        with self.replies(folder, "judge") as policy:
            coming = policy.replies([question.request for question in questions])
            replies = dict(progress.shown(coming, title, "questions", len(questions)))
        for reply in replies.values():
            if reply.status == "failed" and not (reply.too_long or reply.filtered):
                raise RunError(
                    f"The judge failed ({reply.text}), so there is no score. "
                    "The attempts and its verdicts so far are saved, so repeat the command."
                )
        return [replies[index] for index in range(len(questions))]

    @cached_property
    def _source(self) -> PolicySource:
        from tooltune.inference import named_models  # Its client is slow to import, and most runs have no judge.

        config = self._config
        if not config.judge_url:
            return named_models.local(ModelConfig(self._model), config.batch_size, may_think=True)
        address = EndpointConfig(config.judge_url, self._model, config.judge_key_env)
        return named_models.Hosted(address, ("eval.judge_url", "eval.judge"))
