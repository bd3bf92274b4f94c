"""BFCL's items, from V4 or a V2 folder, and their fixed split."""

import json
import logging
import re
from functools import cache

from tooltune.envs.bfcl import backends, multi_turn, tool_text
from tooltune.envs.bfcl.checker import judge, language_of
from tooltune.envs.bfcl.download import code_folder, data_folder
from tooltune.envs.bfcl.multi_turn import MultiTurnItem
from tooltune.envs.items import Benchmark, Item, Named, fixed_sample
from tooltune.errors import UsageError, did_you_mean
from tooltune.trace import Json, Tool, Turn

log = logging.getLogger(__name__)

PYTHON = ["simple_python", "multiple", "parallel", "parallel_multiple"]
NON_LIVE = ["simple_python", "simple_java", "simple_javascript", *PYTHON[1:], "irrelevance"]
LIVE_AST = ["live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"]
LIVE = [*LIVE_AST, "live_irrelevance", "live_relevance"]
_GROUPS = {
    "all": NON_LIVE + LIVE,
    "non_live": NON_LIVE,
    "live": LIVE,
    "python": PYTHON,
    "multi_turn": multi_turn.CATEGORIES,
}
# Of every category and group.
NAMES = [*_GROUPS, *NON_LIVE, *LIVE, *multi_turn.CATEGORIES]
_V2_NAMES = {"simple": "simple_python", "java": "simple_java", "javascript": "simple_javascript"}
_NOT_SCORED = {
    r"rest|exec.*": "it runs calls against live services with four API keys, and BFCL retired it in April 2025",
    r"memory.*|web_search.*|format_sensitivity|agentic": "tooltune scores the single-turn and multi-turn categories",
}
# What the user says, in the official code, when withheld tools are added.
_MORE_TOOLS = "I have updated some more functions you can choose from. What about now?"


class Bfcl:
    """The newest version of the data in a folder. A category's items are read on first use.

    `prompt` says whose wording the tools have: tooltune's or the leaderboard's.
    """

    def __init__(self, folder: str | None, prompt: str = "tooltune") -> None:
        self._folder = folder
        self._as_tool = tool_text.as_leaderboard_tool if prompt == "leaderboard" else tool_text.as_tool
        self._root = data_folder(folder)
        files_by_version: dict[int, dict[str, str]] = {}
        for path in self._root.iterdir():
            if match := re.fullmatch(r"BFCL_v(\d+)_(\w+)\.json", path.name):
                category = _V2_NAMES.get(match[2], match[2])
                files_by_version.setdefault(int(match[1]), {})[category] = path.name
        if not files_by_version:
            raise UsageError(f"{folder} holds no BFCL_v*.json file. Point it at BFCL's data folder.")
        version = max(files_by_version)
        self.name = f"BFCL V{version}"
        self._files = files_by_version[version]
        self._items: dict[str, list[Item]] = {}

    def categories(self, asked: str | list[str]) -> list[str]:
        """The categories that these names and groups stand for. A text is split at its commas."""
        names = asked if isinstance(asked, list) else str(asked).split(",")
        chosen = [category for name in names for category in self._expand(str(name))]
        if not chosen:
            raise UsageError("eval.categories is empty. Name a category, or pass eval=none.")
        return list(dict.fromkeys(chosen))

    def _expand(self, name: str) -> list[str]:
        name = _V2_NAMES.get(name, name)
        for pattern, why in _NOT_SCORED.items():
            if re.fullmatch(pattern, name):
                raise UsageError(f"{name} is not scored: {why}. Take it out of eval.categories.")
        present = [category for category in _GROUPS["all"] + multi_turn.CATEGORIES if category in self._files]
        found = [category for category in _GROUPS.get(name, [name]) if category in present]
        if not found:
            known = [*present, *_GROUPS]
            hint = did_you_mean(name, known)
            raise UsageError(f"{self.name} has no category {name} here.{hint} Use: {', '.join(known)}.")
        return found

    def _rows(self, *parts: str) -> list[Json]:
        path = self._root.joinpath(*parts)
        try:
            return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} cannot be read ({error}). Copy BFCL's data folder again, whole.") from error

    def items(self, category: str) -> list[Item]:
        if category not in self._items:
            file = self._files[category]
            answers = [] if "relevance" in category else self._rows("possible_answer", file)
            expected = {row["id"]: row["ground_truth"] for row in answers}
            rows = self._rows(file)
            if answers and (lost := [row["id"] for row in rows if row["id"] not in expected]):
                raise UsageError(f"possible_answer/{file} has no answer for {lost[0]}. Copy BFCL's data again, whole.")
            self._items[category] = [self._item(row, category, expected.get(row["id"])) for row in rows]
        return self._items[category]

    def _item(self, row: Json, category: str, expected: list[Json] | None) -> Item:
        messages = row["question"][0] if isinstance(row["question"][0], list) else row["question"]
        turns = tuple(Turn(message["role"], message["content"]) for message in messages)
        tools = tuple(self._as_tool(function, language_of(category)) for function in row["function"])
        return Item(row["id"], category, tools, turns, expected, row["function"])

    def everything(self) -> list[Item]:
        return [item for category in self.categories("all") for item in self.items(category)]

    def benchmark(self, categories: str | list[str], split: str, limit: int | None) -> Benchmark:
        """The split's items in the single-turn ones of these categories, with at most `limit` of each."""
        chosen = [name for name in self.categories(categories) if name not in multi_turn.CATEGORIES]
        items, sampled = _sample([self.items(category) for category in chosen], split, limit)
        return Benchmark(self.name, split, items, judge, sampled)

    def multi_turn_sample(
        self, categories: str | list[str], split: str, limit: int | None
    ) -> tuple[list[MultiTurnItem], bool]:
        """The same for the multi-turn ones, and whether any item was left out."""
        chosen = [name for name in self.categories(categories) if name in multi_turn.CATEGORIES]
        return _sample([self._multi_turn_items(category) for category in chosen], split, limit)

    def multi_turn_openings(self) -> list[str]:
        """What the user says first in each multi-turn item."""
        files = [self._files[category] for category in multi_turn.CATEGORIES if category in self._files]
        said = (message["content"] for file in files for row in self._rows(file) for message in row["question"][0])
        return list(dict.fromkeys(said))

    def _multi_turn_items(self, category: str) -> list[MultiTurnItem]:
        backends.import_from(code_folder(self._folder))
        tools = {
            name: [self._as_tool(function, "Python") for function in self._rows("multi_turn_func_doc", f"{file}.json")]
            for name, file in backends.FILES.items()
        }
        file = self._files[category]
        answers = {row["id"]: row["ground_truth"] for row in self._rows("possible_answer", file)}
        return [_multi_turn_item(row, category, answers[row["id"]], tools) for row in self._rows(file)]


def _sample(categories: list[list[Named]], split: str, limit: int | None) -> tuple[list[Named], bool]:
    parts = [[item for item in items if split in ("all", split_of(item.id))] for items in categories]
    sample = [item for part in parts for item in fixed_sample(part, limit)]
    return sample, len(sample) < sum(map(len, parts))


@cache
def load(folder: str | None, prompt: str = "tooltune") -> Bfcl:
    """The data in this folder or wheel, or with none, in the official wheel. It is read once for each process."""
    return Bfcl(folder, prompt)


def queries(folder: str | None) -> list[str]:
    """What training data must not repeat. With no BFCL data at hand it warns and gives none."""
    try:
        data = load(folder)
        return [turn.content for item in data.everything() for turn in item.turns[-1:]] + data.multi_turn_openings()
    except UsageError as error:
        if folder:
            raise
        log.warning("The data is not checked for overlap with BFCL. %s", error)
        return []


def split_of(item_id: str) -> str:
    """Dev is every item whose number divides by five."""
    return "test" if int(re.findall(r"_(\d+)", item_id)[0]) % 5 else "dev"


def _multi_turn_item(
    row: Json, category: str, answers: list[list[str]], tools_of: dict[str, list[Tool]]
) -> MultiTurnItem:
    tools = {tool.name: tool for name in row["involved_classes"] for tool in tools_of[name]}
    requests = []
    for number, (messages, reference) in enumerate(zip(row["question"], answers, strict=True)):
        withheld = row.get("missed_function", {}).get(str(number))
        turns = tuple(Turn(message["role"], message["content"]) for message in messages)
        new_tools = tuple(tools.pop(name) for name in withheld or () if name in tools)
        requests.append(
            multi_turn.ScriptedTurn((Turn("user", _MORE_TOOLS),) if withheld else turns, new_tools, reference)
        )
    return MultiTurnItem(
        row["id"], category, tuple(tools.values()), tuple(requests), row["involved_classes"], row["initial_config"]
    )
