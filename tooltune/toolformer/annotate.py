"""Steps 1 to 3 for each text, saved as they come."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tooltune.config import ToolformerConfig
from tooltune.errors import Stopped
from tooltune.files import append_journal, digest, read_journal, write_jsonl
from tooltune.generation.inference import for_inference
from tooltune.ranks import Ranks
from tooltune.toolformer.filtering import Filter
from tooltune.toolformer.sampling import Proposer
from tooltune.toolformer.texts import Text
from tooltune.toolformer.tools import TextTool, calendar
from tooltune.toolformer.wire import Candidate, Wire
from tooltune.trace import Json

FUNNEL = ("positions", "sampled", "valid", "kept")


class Annotator:
    def __init__(self, model: Any, wire: Wire, tools: Sequence[TextTool], config: ToolformerConfig, seed: int) -> None:
        self._wire, self._config, self._seed = wire, config, seed
        self.proposers = [Proposer(model, wire, tool, config.max_call_tokens) for tool in tools]
        self.filter = Filter(model, wire)

    def candidates(self, proposer: Proposer, ids: list[int], text: Text, seed: int) -> tuple[list[Candidate], Json]:
        """The distinct calls that ran, and the funnel so far."""
        tool = proposer.tool
        places = [] if tool.function is calendar and not text.date else list(proposer.positions(ids))
        samples = proposer.samples(places, seed)
        run = cache(lambda argument: tool.run(argument, text.date))
        calls = [
            Candidate(tool.name, position, argument, result)
            for position, argument in dict.fromkeys(samples)
            if argument is not None and (result := run(argument)) is not None
        ]
        # A marker inside a call would end it early when it is read back.
        calls = [
            call
            for call in calls
            if not any(mark in call.argument + call.result for mark in (self._wire.closer, self._wire.arrow))
        ]
        return calls, {"positions": len(places), "sampled": len(samples), "valid": len(calls)}

    def annotate(self, number: int, text: Text) -> Json:
        ids = self._wire.encode(text.text)[: self._config.max_text_tokens]
        funnels, scored, best = {}, [], dict[int, tuple[float, Candidate]]()
        for proposer in self.proposers:
            # Seeded by the text, so that neither a resume nor the number of ranks changes the result.
            calls, funnels[proposer.tool.name] = self.candidates(
                proposer, ids, text, int(digest([self._seed, number])[:12], 16)
            )
            for call, gain in self.filter.gains(ids, calls, proposer.tool.tau_f).items():
                scored.append((call, gain))
                if gain >= proposer.tool.tau_f and gain > best.get(call.position, (-1e9,))[0]:
                    best[call.position] = gain, call
        kept = [call for _, call in best.values()]
        for name, funnel in funnels.items():
            funnel["kept"] = sum(call.tool == name for call in kept)
        calls_out = [
            dataclasses.asdict(call)
            | {"gain": round(gain, 4), "kept": call in kept, "context": self._around(ids, call)}
            for call, gain in scored
        ]
        return {
            "number": number,
            "text": self._wire.decode(self._wire.inserted(ids, kept)),
            "calls": calls_out,
            "funnel": funnels,
        }

    def _around(self, ids: list[int], call: Candidate) -> str:
        before, after = ids[max(0, call.position - 12) : call.position], ids[call.position : call.position + 6]
        return " ".join((self._wire.decode(before) + self._wire.written(call) + self._wire.decode(after)).split())


def annotate_all(
    texts: Sequence[Text], journal: Path, ranks: Ranks, load: Callable[[], Any], make: Callable[[Any], Annotator]
) -> list[Json]:
    """Each rank takes one text a round. Texts that the journal already has are skipped."""

    def reopen() -> set[int]:
        write_jsonl(journal, rows := read_journal(journal))
        return {row["number"] for row in rows}

    done = ranks.once(reopen)
    if todo := [number for number in range(len(texts)) if number not in done]:
        with for_inference(model := ranks.each(load)):
            annotator = ranks.each(lambda: make(model))
            for start in tqdm(
                range(0, len(todo), ranks.size), desc="Annotating", leave=False, disable=None if ranks.main else True
            ):
                mine = todo[start + ranks.rank : start + ranks.rank + 1]
                rows = ranks.gather(ranks.each(lambda: [annotator.annotate(number, texts[number]) for number in mine]))  # noqa: B023
                if ranks.main:
                    append_journal(journal, sum(rows, []))
                if ranks.stop_requested():
                    raise Stopped(f"Stopped while annotating. Go on with: tooltune toolformer resume={journal.parent}")
    return ranks.once(lambda: sorted(read_journal(journal), key=lambda row: row["number"]))


def kept_calls(row: Json) -> list[Candidate]:
    return [
        Candidate(call["tool"], call["position"], call["argument"], call["result"])
        for call in row["calls"]
        if call["kept"]
    ]


def summary(rows: Sequence[Json]) -> Json:
    """For each tool: the funnel, and the best and worst calls."""
    tools = {}
    for name in rows[0]["funnel"]:
        totals: Counter[str] = Counter()
        for row in rows:
            totals.update(row["funnel"][name])
        calls = sorted(
            (call for row in rows for call in row["calls"] if call["tool"] == name), key=lambda call: -call["gain"]
        )
        shown = [{"gain": call["gain"], "context": call["context"]} for call in calls]
        tools[name] = {
            "funnel": {stage: totals[stage] for stage in FUNNEL},
            "best": shown[:5],
            "worst": shown[5:][::-1][:5],
        }
    return tools
