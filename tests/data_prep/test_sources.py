"""What the user names as data: which files and keys are read, the tool list, rows in memory, and odd names."""

import json
import lzma
from pathlib import Path

import pytest
import yaml

from tests import standins, tiny
from tooltune.data_prep.pipeline import read_traces, traces_at
from tooltune.data_prep.sources import resolve
from tooltune.legacy.reading import as_begun

ROWS = [each.to_json() for each in tiny.LESSONS]
CARD = """---
license: mit
configs:
- config_name: small
  data_files:
  - {split: train, path: parts/a-*}
  - {split: hard, path: parts/b-*}
- config_name: large
  data_files: [parts/c-*]
---
"""


def lines(*numbers):
    return "".join(json.dumps(ROWS[number]) + "\n" for number in numbers).encode()


def folder(**files):
    for name, content in files.items():
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@pytest.fixture
def converted(cli):
    """Gives the numbers of the lessons that were read, and the summary."""

    def run(*words):
        summary = cli("convert", *words, "-o", "out.jsonl").out
        return [ROWS.index(row) for row in tiny.read("out.jsonl")], summary

    return run


@pytest.mark.parametrize("held", ["test.jsonl", "calls_valid.jsonl", "dev/a.jsonl", "held-out.jsonl"])
@pytest.mark.parametrize("source", ["data", "data/**/*.jsonl"])
def test_a_held_out_file_stays_out_unless_it_is_named(converted, held, source):
    folder(**{"train.jsonl": lines(0), "latest.jsonl": lines(1), held: lines(2)})
    numbers, summary = converted(source)
    assert numbers == [1, 0] and f"Left out as held-out data: {Path('data', held)}." in summary
    assert converted(f"data/{held}")[0] == [2]


def test_a_split_is_chosen_among_files_and_an_evaluation_set_is_read_whole(cli, converted):
    folder(**{"train.jsonl": lines(0), "test.jsonl": lines(1)})
    assert converted("data@split=test")[0] == converted("data/test*")[0] == [1]
    assert "has no split tset" in cli("convert", "data@split=tset", "-o", "out.jsonl", code=2).err
    assert len(traces_at("data")) == 2


def test_a_held_out_key_stays_out_unless_it_is_named_or_alone(cli, converted):
    Path("in.json").write_text(json.dumps({"data": {"test": ROWS[2:], "train": ROWS[:2]}}))
    numbers, summary = converted("in.json")
    assert numbers == [0, 1] and "Read 2 records" in summary and "held-out data: 'data/test' in in.json" in summary
    assert converted("in.json@split=test")[0] == [2, 3, 4]
    Path("in.json").write_text(json.dumps({"test": ROWS[:1]}))
    assert converted("in.json")[0] == [0]


def test_every_file_of_a_folder_is_read_or_mentioned(converted):
    folder(**{"a.jsonl.xz": lzma.compress(lines(0)), "b.log": lines(1), "c.tar.gz": b"", "d.rejects.jsonl": b""})
    numbers, summary = converted("data")
    assert numbers == [0] and all(name in summary for name in ("b.log", "c.tar.gz", "d.rejects.jsonl"))


def test_a_run_of_the_first_release_keeps_the_files_that_it_recorded(cli):
    folder(**{"train.jsonl": lines(0), "test.jsonl": lines(1), "more.csv": b""})
    recorded = ["data/test.jsonl", "data/train.jsonl"]
    assert as_begun(resolve("data")[0], recorded).files == tuple(map(Path, recorded))


def test_a_card_says_which_files_are_of_which_config_and_split(cli, converted):
    parts = {f"parts/{letter}-0.jsonl": lines(number) for number, letter in enumerate("abc")}
    folder(**parts, **{"README.md": CARD.encode()})
    wanted = {"": [0, 2], "@config=small": [0], "@config=small@split=hard": [1], "@config=large": [2]}
    assert {options: converted(f"data{options}")[0] for options in wanted} == wanted
    assert "Use one of: small, large" in cli("convert", "data@config=tiny", "-o", "out.jsonl", code=2).err


def test_a_hub_dataset_gives_its_train_split_or_the_config_and_split_that_are_named(tmp_path):
    hub = standins.Hub()
    hub.files["org/plain"] = {"data/train.jsonl": lines(0, 1), "data/test.jsonl": b"{}"}
    hub.files["org/carded"] = {"README.md": CARD.encode(), "parts/a-0.jsonl": b"{}", "parts/b-0.jsonl": lines(2)}
    with standins.serving(hub) as url:
        options = {"cwd": tmp_path, **hub.env(url, tmp_path)}
        tiny.run("convert", "org/plain", "org/carded@config=small@split=hard", "-o", "out.jsonl", **options)
        missing = tiny.run("convert", "org/none", "-o", "out.jsonl", code=2, **options)
    assert tiny.read(tmp_path / "out.jsonl") == ROWS[:3] and "org/none is not a local path" in missing.stderr
    assert not any(path.endswith("a-0.jsonl") for path in hub.requests)


def test_rows_in_memory_are_a_source(tmp_path, monkeypatch):
    from datasets import Dataset

    monkeypatch.setenv("TOOLTUNE_CACHE", str(tmp_path))
    file = tiny.write(tmp_path / "a.jsonl", ROWS[:2])
    for paths in (ROWS, Dataset.from_list(ROWS), [file, ROWS[2:]], {"path": ROWS, "weight": 1}):
        assert read_traces(paths)[0] == tiny.LESSONS


WEATHER = tiny.WEATHER.to_json()["function"]
LISTED = {"name": "weather", "description": WEATHER["description"], "inputSchema": WEATHER["parameters"]}
TOOL_FILES = {
    "openai.json": json.dumps([tiny.WEATHER.to_json()], indent=1),
    "mcp.json": json.dumps({"tools": [LISTED]}),
    "rpc.json": json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"tools": [LISTED]}}),
    "tools.py": 'def weather(city: str):\n    """Does weather."""\n',
}


@pytest.mark.parametrize("name", TOOL_FILES)
def test_tools_go_to_the_records_that_list_none(cli, converted, name):
    tiny.write("in.jsonl", [ROWS[0], {**ROWS[1], "tools": None}])
    numbers, summary = converted("in.jsonl")
    assert numbers == [0] and "1 no_tool_list" in summary and "--tools" in summary
    Path(name).write_text(TOOL_FILES[name])
    assert converted("in.jsonl", "--tools", name)[0] == [0, 1]


def test_the_tool_list_in_the_folder_of_the_logs_is_not_read_as_records(converted):
    folder(**{"a.jsonl": lines(1), "tools.json": TOOL_FILES["mcp.json"].encode()})
    assert converted("data", "--tools", "data/tools.json", "--strict")[0] == [1]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"mcpServers": {"a": {"command": "no-such-program"}}}', "Check its command or address"),
        (json.dumps({"tools": [LISTED], "nextCursor": "2"}), "one page"),
        ('{"mcpServers": {"a": {"command": "no-such-program"}}]}', "stray comma"),
        ("[{}]", "a tool needs a name"),
        ("[]", "lists no tool"),
    ],
)
def test_a_tool_list_that_cannot_be_used_is_refused_with_the_mend(cli, content, said):
    Path("tools.json").write_text(content)
    assert said in cli("convert", tiny.write("in.jsonl", ROWS), "--tools", "tools.json", "-o", "o.jsonl", code=2).err


def test_paths_and_names_are_taken_as_typed(cli):
    Path("a, b.jsonl").touch()
    typed = {
        "data.path": "traces (1).jsonl",
        "output_dir": "2024_01",
        "model.revision": "0123e45",
        "eval.path": "a, b.jsonl",
        "eval.bfcl_dir": "it's = here\\",
    }
    found = yaml.safe_load(cli("train", *(f"{key}={value}" for key, value in typed.items()), "--cfg", "job").out)
    assert [found["data"]["path"], found["output_dir"], found["model"]["revision"]] == list(typed.values())[:3]
    assert [found["eval"]["path"], found["eval"]["bfcl_dir"]] == list(typed.values())[3:]
    listed = yaml.safe_load(cli("train", "data.path=[a (1).json@limit=2, 1.10]", "output_dir=null", "--cfg", "job").out)
    assert (listed["data"]["path"], listed["output_dir"]) == (["a (1).json@limit=2", "1.10"], None)
