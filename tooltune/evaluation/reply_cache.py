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
        """Adds to an evaluation's file the known replies that it lacks."""
        begun = read_journal(predictions)
        answered = {row["id"] for row in begun}
        known = self._known()
        if rows := [known[key] for name, key in self._keys.items() if key in known and name not in answered]:
            write_jsonl(predictions, [*begun, *rows])

    def keep(self, predictions: Path) -> None:
        known = self._known() | {self._keys[row["id"]]: row for row in read_journal(predictions)}
        write_jsonl(self._file, ({"key": key, "prediction": row} for key, row in known.items()))

    def _known(self) -> dict[str, Json]:
        return {row["key"]: row["prediction"] for row in read_journal(self._file)}


def _key(item: Item) -> str:
    return digest([item_text(item), [tool.schema for tool in item.tools]])
