"""Stages 1 to 3 for each text: sample calls, run them, and keep those that help. Results are saved as they come."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

from transformers import PreTrainedModel

from tooltune.config import ToolformerConfig
from tooltune.errors import Stopped
from tooltune.inference import models
from tooltune.inference.cuda import without_cudnn_attention
from tooltune.inference.model_setup import for_inference
from tooltune.ranks import Ranks
from tooltune.toolformer.filtering import Filter
from tooltune.toolformer.sampling import Proposer
from tooltune.toolformer.texts import Text
from tooltune.toolformer.tools import TextTool
from tooltune.toolformer.wire import Candidate, Wire
from tooltune.trace import Json
from tooltune.training.job import Job
from tooltune.utils import progress
from tooltune.utils.files import append_journal, digest, read_journal, write_jsonl

FUNNEL = ("positions", "sampled", "valid", "kept")
_SHOWN_CALLS = 5


@dataclass(frozen=True)
class ScoredCall(Candidate):
    """`gain` is how far the call lowers the loss, and `context` shows it among the words around it."""

    gain: float
    kept: bool
    context: str


@dataclass(frozen=True)
class Annotation:
    """One line of annotations.jsonl. `text` holds the kept calls, and `funnel` has the counts of each tool."""

    number: int
    text: str
    calls: list[ScoredCall]
    funnel: dict[str, dict[str, int]]

    @classmethod
    def from_json(cls, row: Json) -> "Annotation":
        return cls(row["number"], row["text"], [ScoredCall(**call) for call in row["calls"]], row["funnel"])

    @property
    def kept_calls(self) -> list[ScoredCall]:
        return [call for call in self.calls if call.kept]


class Annotator:
    """Annotates one text at a time with all the tools. Each place keeps at most its best call."""

    def __init__(
        self, model: PreTrainedModel, wire: Wire, tools: Sequence[TextTool], config: ToolformerConfig, seed: int
    ) -> None:
        self._wire = wire
        self._max_text_tokens = config.max_text_tokens
        self._seed = seed
        self.proposers = [Proposer(model, wire, tool, config.max_call_tokens) for tool in tools]
        self.filter = Filter(model, wire)

    def annotate(self, number: int, text: Text) -> Annotation:
        ids = self._wire.encode(text.text)[: self._max_text_tokens]
        # Seeded by the text, so that neither a resume nor the number of ranks changes the result.
        seed = int(digest([self._seed, number])[:12], 16)
        funnels = {}
        gains: dict[Candidate, float] = {}
        best_at: dict[int, Candidate] = {}
        for proposer in self.proposers:
            tool = proposer.tool
            calls, funnels[tool.name] = self.candidates(proposer, ids, text, seed)
            for call, gain in self.filter.gains(ids, calls, tool.tau_f).items():
                gains[call] = gain
                rival = best_at.get(call.position)
                if gain >= tool.tau_f and (rival is None or gain > gains[rival]):
                    best_at[call.position] = call

        kept = list(best_at.values())
        for name, funnel in funnels.items():
            funnel["kept"] = sum(call.tool == name for call in kept)
        scored = [
            ScoredCall(**asdict(call), gain=round(gain, 4), kept=call in kept, context=self._context(ids, call))
            for call, gain in gains.items()
        ]
        return Annotation(number, self._wire.decode(self._wire.inserted(ids, kept)), scored, funnels)

    def candidates(
        self, proposer: Proposer, ids: list[int], text: Text, seed: int
    ) -> tuple[list[Candidate], dict[str, int]]:
        """The distinct calls that ran, and the funnel so far."""
        tool = proposer.tool
        places = [] if tool.needs_date and not text.date else list(proposer.positions(ids))
        samples = proposer.samples(places, seed)
        run_once = cache(partial(tool.run, date=text.date))
        calls = []
        for position, argument in dict.fromkeys(samples):
            if argument is None or (result := run_once(argument)) is None:
                continue
            # A marker inside a call would end it early when it is read back.
            if not any(marker in argument + result for marker in (self._wire.closer, self._wire.arrow)):
                calls.append(Candidate(tool.name, position, argument, result))
        return calls, {"positions": len(places), "sampled": len(samples), "valid": len(calls)}

    def _context(self, ids: list[int], call: Candidate) -> str:
        before = self._wire.decode(ids[max(0, call.position - 12) : call.position])
        after = self._wire.decode(ids[call.position : call.position + 6])
        return " ".join((before + self._wire.written(call) + after).split())


def annotate_all(
    job: Job, texts: Sequence[Text], wire: Wire, tools: Sequence[TextTool], config: ToolformerConfig
) -> list[Annotation]:
    """One annotation for each text, in order. Texts that the run's journal already has are not annotated again."""
    ranks = job.ranks
    journal = job.run.path / "annotations.jsonl"
    done = ranks.once(lambda: _reopen(journal))
    if todo := [(number, text) for number, text in enumerate(texts) if number not in done]:
        model = ranks.each(lambda: models.load(job.setup.spec(), job.setup.device).model)
        with for_inference(model), without_cudnn_attention():
            annotator = ranks.each(lambda: Annotator(model, wire, tools, config, job.setup.args.seed))
            starts = range(0, len(todo), ranks.size)
            for start in progress.shown(starts, "Annotating", "rounds", len(starts)) if ranks.main else starts:
                _annotate_round(annotator, todo[start : start + ranks.size], journal, ranks)
    rows = ranks.once(lambda: read_journal(journal))
    return sorted(map(Annotation.from_json, rows), key=lambda annotation: annotation.number)


def _reopen(journal: Path) -> set[int]:
    """The numbers of the saved texts. Writing the rows again drops a line that a kill left unfinished."""
    rows = read_journal(journal)
    write_jsonl(journal, rows)
    return {row["number"] for row in rows}


def _annotate_round(annotator: Annotator, texts: Sequence[tuple[int, Text]], journal: Path, ranks: Ranks) -> None:
    """Each rank takes one of the texts, if there are enough."""
    mine = texts[ranks.rank :: ranks.size]
    parts = ranks.gather(ranks.each(lambda: [annotator.annotate(number, text) for number, text in mine]))
    ranks.once(lambda: append_journal(journal, [asdict(annotation) for part in parts for annotation in part]))
    if ranks.stop_requested():
        raise Stopped("Stopped while annotating.")


def summary(annotations: Sequence[Annotation]) -> dict[str, Json]:
    """For each tool: the funnel, and the best and worst calls."""
    tools = {}
    for name in annotations[0].funnel:
        funnel = {stage: sum(each.funnel[name][stage] for each in annotations) for stage in FUNNEL}
        calls = [call for each in annotations for call in each.calls if call.tool == name]
        calls.sort(key=lambda call: -call.gain)
        shown = [{"gain": call.gain, "context": call.context} for call in calls]
        rest = shown[_SHOWN_CALLS:]
        tools[name] = {"funnel": funnel, "best": shown[:_SHOWN_CALLS], "worst": rest[::-1][:_SHOWN_CALLS]}
    return tools
