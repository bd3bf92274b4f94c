"""From the user's files to token sequences, with the data report."""

import logging
from dataclasses import dataclass
from typing import IO, Any

from tooltune.config import Config
from tooltune.data_prep.audit import StepCounts
from tooltune.data_prep.ledger import Dropped, Ledger
from tooltune.data_prep.pipeline import prepare
from tooltune.data_prep.sources import Source
from tooltune.files import digest, file_digest
from tooltune.formats.base import Format
from tooltune.scoring import bfcl
from tooltune.similarity import words
from tooltune.trace import Json, Trace
from tooltune.training.examples import Encoded, group_of, join_steps, tokenise

log = logging.getLogger(__name__)


@dataclass
class Prepared:
    dataset: list[Encoded]
    held_out: list[Trace]
    report: Json
    queries: set[str]


def query_key(trace: Trace) -> str:
    return digest(words(trace.query))[:16]


def describe_inputs(sources: list[Source]) -> list[Json]:
    return [
        {
            "name": source.name,
            "public": source.public,
            "license": source.license,
            "sha256": {file.name if source.public else str(file): file_digest(file) for file in source.files},
        }
        for source in sources
    ]


def prepare_data(
    config: Config, sources: list[Source], fmt: Format, tokenizer: Any, max_length: int, rejects: IO[str] | None = None
) -> Prepared:
    ledger = Ledger(rejects, config.data.strict)
    avoid = bfcl.queries(config.eval.bfcl_dir) if config.data.decontaminate else []
    train, held = prepare(sources, config.data, ledger, config.seed, avoid)
    drafts, dataset, counts = list(train), [], StepCounts()
    for draft, steps in zip(drafts, tokenise([draft.trace for draft in drafts], fmt, tokenizer), strict=True):
        for turn, step in steps.items():
            if not step.prompt:
                ledger.refuse(
                    draft, turn, Dropped("template_refused", "the model's chat template cannot render this step")
                )
            elif len(step.ids) > max_length:
                ledger.refuse(
                    draft, turn, Dropped("too_long", f"{len(step.ids)} tokens, over the limit of {max_length}")
                )
        if draft.trace.targets:
            dataset.append(join_steps([steps[turn] for turn in draft.trace.targets], group_of(draft.trace)))
            counts.add(ledger.keep(draft))
    ledger.require_some()
    held_out = [ledger.keep(draft) for draft in held]
    counts.warn_of_empty_thoughts(config.target.name)
    report = ledger.report() | {"validation_traces": len(held_out), "shares": counts.shares()}
    return Prepared(dataset, held_out, report, {query_key(draft.trace) for draft in drafts})
