"""Nothing is lost, or let in, without a word."""

import json
from dataclasses import replace
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.data_prep.depot import ANSWERS, ASKS, CALLS, MESSAGES, RETURNS, TURNS, chat, read_file
from tests.data_prep.test_containers import ROWS, as_csv
from tests.tiny import calls, tool, trace, user
from tooltune.data_prep.augment import mask


def test_rows_of_a_held_out_split_stay_out_unless_it_is_named(cli):
    tiny.write(
        "in.jsonl", [row | {"split": split} for row, split in zip(ROWS, ("train", "test", "test"), strict=False)]
    )
    assert "held-out data: 2 rows of split 'test'" in cli("convert", "in.jsonl", "-o", "out.jsonl").out
    for split, rows in (("train", ROWS[:1]), ("test", ROWS[1:3])):
        cli("convert", f"in.jsonl@split={split}", "-o", "out.jsonl")
        assert tiny.read("out.jsonl") == rows


@pytest.mark.parametrize("required", [["id", "assignee"], ["id"]])
def test_a_null_argument_in_parquet_is_kept_if_it_is_required_and_else_named(tmp_path, required):
    assign = tool("assign", required, id="integer", assignee={"type": ["string", "null"]})
    rows = [
        trace([assign], user("Go"), calls(("assign", {"id": 1, "assignee": who}))).to_json() for who in (None, "bo")
    ]
    pq.write_table(
        pa.Table.from_pylist([row | {"tools": json.dumps(row["tools"])} for row in rows]), tmp_path / "a.parquet"
    )
    (found, _), report = read_file(tmp_path / "a.parquet")
    is_kept = "assignee" in found.turns[1].calls[0].arguments
    assert is_kept == ("assignee" in required) != ("assign.assignee" in str(report["notes"]))


def test_a_result_of_20_megabytes_is_too_long_and_the_call_before_it_stays(read):
    (found,), report = read(chat(ASKS, CALLS, RETURNS | {"content": "ab " * 7_000_000}, ANSWERS))
    assert found.turns == TURNS[:2] and report["steps_dropped"] == {"too_long": 1}


def test_a_masked_trace_keeps_its_teachers_credit(read):
    (found,), _ = read(chat(*MESSAGES))
    assert mask(replace(found, synthetic={"teacher": "t"}), Random(0)).synthetic == {"teacher": "t"}


@pytest.mark.parametrize("above", ["sep=;\r\n", "Support chats, May\r\n\r\n", "Chats;;\r\nExported on 9 April;;\r\n"])
def test_lines_above_a_tables_header_are_passed_over(cli, above):
    Path("in.csv").write_text(above + as_csv(ROWS, delimiter=";"))
    assert read_file("in.csv")[0] == tiny.LESSONS
