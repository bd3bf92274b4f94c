"""The model card of an export. It is made from the run, and holds nothing private."""

from pathlib import Path

import jinja2
import yaml

from tooltune.reporting import tables
from tooltune.trace import Json


def _source(source: Json) -> Json:
    """A local file's name may itself be private, so only public sources are named."""
    name = source["name"]
    label = f"tooltune's synthetic traces (`{name}`)" if name.startswith("synth:") else f"`{name}`"
    return {
        "name": label if source["public"] else "local files, not published",
        "license": source["license"] or "not known",
    }


def model_card(card: Json, metrics: Json, report: Json, merged: bool, repo: str, check: Json) -> str:
    base, epoch = card["model"], card.get("epoch")
    records = [record for record in metrics.get("evals", []) if record["epoch"] in (0, epoch)]
    header = {
        "library_name": "transformers" if merged else "peft",
        **({"base_model": base["name"]} if "/" in base["name"] else {}),
        "pipeline_tag": "text-generation",
        "tags": ["tooltune", "function-calling", "lora"],
    }
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    return environment.from_string(Path(__file__).with_name("card.jinja").read_text(encoding="utf-8")).render(
        header=yaml.safe_dump(header, sort_keys=False),
        card=card,
        merged=merged,
        repo=repo,
        check=check,
        sources=[_source(source) for source in metrics.get("inputs", []) if source.get("trained_on", True)],
        report=report,
        scores={title: tables.score_rows(group) for title, group in tables.comparable(records).items()},
        versions=metrics.get("versions", {}),
    )
