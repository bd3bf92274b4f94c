"""A model's predictions, kept outside any run for later runs that ask it the same items."""

from pathlib import Path

from tooltune.config import EndpointConfig
from tooltune.envs.items import Benchmark, Item
from tooltune.evaluation.naming import identify, item_text
from tooltune.inference.adapters import ModelSpec
from tooltune.trace import Json
from tooltune.utils.files import cache_dir, digest, read_journal, write_jsonl


class ReplyCache:
    """`asking` is JSON for all else that shapes a reply, such as the limit on tokens."""

    def __init__(self, spec: ModelSpec, asking: object, benchmark: Benchmark) -> None:
        name = digest([identify(spec, EndpointConfig()).to_json(), spec.prompt_edition, asking])[:24]
        self._file = cache_dir() / "replies" / f"{name}.jsonl"
        self._keys = {item.id: _key(item) for item in benchmark.items}

    def fill(self, predictions: Path) -> None:
        """Starts an evaluation's file with what is known, unless it has begun."""
        if predictions.exists():
            return
        known = self._known()
        if rows := [known[key] for key in self._keys.values() if key in known]:
            write_jsonl(predictions, rows)

    def keep(self, predictions: Path) -> None:
        known = self._known() | {self._keys[row["id"]]: row for row in read_journal(predictions)}
        write_jsonl(self._file, ({"key": key, "prediction": row} for key, row in known.items()))

    def _known(self) -> dict[str, Json]:
        return {row["key"]: row["prediction"] for row in read_journal(self._file)}


def _key(item: Item) -> str:
    return digest([item_text(item), [tool.schema for tool in item.tools]])
