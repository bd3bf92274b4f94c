"""The model card of an export. It is made from the run, and holds nothing private."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml

from tooltune.exporting.checks import ExportChecks
from tooltune.reporting import retention, tables
from tooltune.store.records import InputRecord, RunRecord
from tooltune.store.runs import Run
from tooltune.trace import Json


@dataclass(frozen=True)
class Loading:
    """How others load the export. `loader` is a class of transformers."""

    repo: str
    loader: str
    dtype: str
    vllm_parser: str


def model_card(card: Json, run: Run | None, loading: Loading, checks: ExportChecks) -> str:
    """`card` is the adapter's tooltune.json."""
    data = run.data_report if run else {}
    record = run.record if run and data else RunRecord()
    evaluations = [each for each in record.evals if each.epoch in record.key_epochs]
    base = card["model"]["name"]
    tags = ["tooltune", "function-calling", *(["lora"] if checks.is_tuned else [])]
    if checks.gguf:
        tags.append("gguf")
    if data.get("teachers"):
        tags.append("synthetic-data")
    header = {
        "library_name": "transformers" if checks.merged else "peft",
        **({"base_model": base} if "/" in base else {}),
        "pipeline_tag": "text-generation",
        "tags": tags,
    }
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters["code"] = _as_code
    return environment.from_string(Path(__file__).with_name("model_card.jinja").read_text(encoding="utf-8")).render(
        header=yaml.safe_dump(header, sort_keys=False),
        card=card,
        merged=checks.merged,
        repo=loading.repo,
        dtype=loading.dtype,
        vllm_parser=loading.vllm_parser,
        check=checks,
        loader=loading.loader,
        sources=[_source(source) for source in record.inputs if source.trained_on],
        report=data,
        scores={title: tables.score_rows(group) for title, group in tables.comparable(evaluations).items()},
        retention=retention.describe(record),
        versions=record.versions,
    )


def _as_code(text: str) -> str:
    """A name from the user's data, which must not end its span and become Markdown."""
    return f"`{' '.join(text.replace('`', ' ').split())}`"


def _source(source: InputRecord) -> dict[str, str]:
    """A local file's name may itself be private, so only public sources are named."""
    label = f"tooltune's synthetic traces (`{source.name}`)" if source.name.startswith("synth:") else f"`{source.name}`"
    return {"name": label if source.public else "local files, not published", "license": source.license or "not known"}
