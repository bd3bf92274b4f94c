import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import tracemalloc
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.tiny import calls, tool, trace, user
from tooltune.data_prep.ledger import Ledger
from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.reading import SourceReader
from tooltune.data_prep.sources import resolve
from tooltune.data_prep.synth import sets
from tooltune.errors import UsageError
from tooltune.messages import literals

ROWS = [each.to_json() for each in tiny.LESSONS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=1)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **dialect)
    writer.writerow(["id", "tools", "messages"])
    writer.writerows([row["id"], json.dumps(row["tools"]), json.dumps(row["messages"], indent=1)] for row in rows)
    return text.getvalue()


def read(tmp_path, content, name="data.json"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_traces(tmp_path / name)


SAVED = {
    "array": ARRAY,
    "bom": "\ufeff" + LINES,
    "joined files with boms": "".join("\ufeff" + line for line in LINES.splitlines(True)),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without bom": ARRAY.encode("utf-16-be"),
    "crlf and blanks": "\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "gzip": gzip.compress(ARRAY.encode()),
    "bz2": bz2.compress(LINES.encode()),
    "xz": lzma.compress(LINES.encode()),
    "zstd": zstd(LINES.encode()),
    "nested": json.dumps({"version": 2, "tags": ["a"], "info": {"x": 1}, "data": {"train": ROWS}}),
    "keyed by id": json.dumps(dict(enumerate(ROWS)), indent=2),
    "under conversations": json.dumps({"conversations": ROWS}),
    "pretty objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines with commas": LINES.replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, form, name):
    traces, report = read(tmp_path, SAVED[form], name)
    assert traces == tiny.LESSONS and not report["dropped"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", as_csv(ROWS)),
        ("data.csv", "\ufeff" + as_csv(ROWS, delimiter=";") + ";;\r\n"),
        ("data.tsv", as_csv(ROWS, delimiter="\t").encode("utf-16")),
        ("data.csv.gz", gzip.compress(as_csv(ROWS).encode())),
    ],
    ids=range(4),
)
def test_a_table_with_json_in_its_cells(tmp_path, name, content):
    traces, report = read(tmp_path, content, name)
    assert traces == tiny.LESSONS and not report["dropped"]


def test_a_table_with_a_quote_left_open_is_refused_with_its_line(cli):
    Path("in.csv").write_text('id,messages\n1,"[]\n2,"[]"\n')
    assert "in.csv, line 3 is not valid CSV" in cli("convert", "in.csv", "-o", "out.jsonl", code=2).err


@pytest.mark.parametrize(("kind", "named"), [("gztar", "tar"), ("tar", "tar"), ("zip", "zip")])
def test_an_archive_is_refused_by_name(cli, kind, named):
    Path("logs").mkdir()
    tiny.write("logs/a.jsonl", ROWS)
    archive = shutil.make_archive("logs", kind, "logs")
    assert f"is a {named} archive. Unpack it" in cli("convert", archive, "-o", "out.jsonl", code=2).err


def test_a_misspelled_record_under_a_key_is_counted(tmp_path):
    _, report = read(tmp_path, json.dumps({"1": {"mesages": []}, "2": ROWS[0], "3": {}, "4": ROWS[1]}))
    assert (report["read"], report["dropped"]) == (4, {"unknown_format": 2})


@pytest.mark.parametrize("indent", [None, 1])
def test_no_missing_quote_or_bracket_in_an_array_loses_its_neighbours_unseen(tmp_path, indent):
    texts = [json.dumps(row, indent=indent) for row in ROWS]
    places = [place for place, char in enumerate(texts[1]) if char in '"[]{}']
    for place in places:
        broken = texts[1][:place] + texts[1][place + 1 :]
        try:
            traces, report = read(tmp_path, "[" + ",\n".join([texts[0], broken, *texts[2:]]) + "]")
        except UsageError as error:
            assert "line " in str(error) and "record " in str(error)
        else:
            assert traces == [tiny.LESSONS[0], *tiny.LESSONS[2:]] and report["read"] == len(ROWS), broken


def test_no_call_gains_a_foreign_key_and_a_real_null_stays(cli):
    tools = [tool("ferry", ["port"], port="string", note="string"), tool("kiln", degrees="integer")]
    made = [("ferry", {"port": "Oslo", "note": None}), ("kiln", {"degrees": 900}), ("ferry", {"port": "Rome"})]
    tiny.write("in.jsonl", [trace(tools, user("Go"), calls(call)) for call in made])
    cli("convert", "in.jsonl", "-o", "out.jsonl", "--target", "json")
    assert [json.loads(row["completion"][0]["content"]) for row in tiny.read("out.jsonl")] == [
        [{"name": name, "arguments": arguments}] for name, arguments in made
    ]


def test_values_keep_their_type(cli):
    values = [3, 0.5, "007", 1e-12, "2031-04-09", 3.0, 2**70]
    tiny.write("in.jsonl", [trace([tool("f", x={})], user("Go"), calls(("f", {"x": value}))) for value in values])
    cli("convert", "in.jsonl", "-o", "out.jsonl", "--target", "json")
    found = [json.loads(row["completion"][0]["content"])[0]["arguments"]["x"] for row in tiny.read("out.jsonl")]
    assert repr(found) == repr(values)


def test_parquet_struct_columns_do_not_add_keys(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    traces, report = read_traces(tmp_path / "a.parquet")
    assert traces == tiny.LESSONS and report["repaired"] == {"column_nulls_removed": len(ROWS)}


def test_a_column_of_times_does_not_cost_its_rows(tmp_path):
    rows = [{"at": datetime(2031, 4, 9), **row} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_traces(tmp_path / "a.parquet")[0] == tiny.LESSONS


def test_a_saved_datasets_folder(tmp_path):
    from datasets import Dataset, DatasetDict

    rows = Dataset.from_list(
        [{key: json.dumps(value) if key != "id" else value for key, value in row.items()} for row in ROWS]
    )
    DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "saved")
    traces, report = read_traces(tmp_path / "saved")
    assert traces == tiny.LESSONS and report["read"] == len(ROWS)


@pytest.mark.parametrize(
    "content",
    [LINES[:-30], ARRAY[:-60], ARRAY[:-1], gzip.compress(LINES.encode() * 999)[:-12]],
    ids=range(4),
)
def test_a_cut_off_file_is_reported_and_its_whole_records_are_kept(tmp_path, content):
    traces, report = read(tmp_path, content)
    assert report["dropped"]["cut_off_file"] == 1 and traces[:4] == tiny.LESSONS[:4]


@pytest.mark.parametrize("layout", ["{}\n{}\n{}\n", "[{}, {}, {}]"])
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ('{"messages": [oops]}', "invalid_json"),
        ('{"messages": NaN}', "invalid_json"),
        ('{"a": 1}', "unknown_format"),
        ('{"a": 1, "a": 2}', "repeated_key"),
        ('{"messages": ' + "[" * 70 + "]" * 70 + "}", "too_deep"),
        ('{"messages": ' + "[" * 50_000 + "]" * 50_000 + "}", "too_deep"),
    ],
    ids=range(6),
)
def test_a_bad_record_is_rejected_by_name_and_its_neighbours_stay(cli, layout, bad, reason):
    Path("in.json").write_text(layout.format(json.dumps(ROWS[0]), bad, json.dumps(ROWS[1])))
    if reason == "invalid_json" and layout.startswith("["):
        assert "after record 1, at line 1" in cli("convert", "in.json", "-o", "out.jsonl", code=2).err
        return
    cli("convert", "in.json", "-o", "out.jsonl")
    (reject,) = tiny.read("out.rejects.jsonl")
    assert (reject["file"], reject["position"][-2:], reject["reason"]) == ("in.json", " 2", reason)
    assert tiny.read("out.jsonl") == ROWS[:2]
    assert f"{reason} in in.json" in cli("convert", "in.json", "-o", "strict.jsonl", "--strict", code=2).err
    assert not list(Path().glob("*strict*"))


@pytest.mark.parametrize("layout", ["{}\n{}\n", "[{}, {}]"])
def test_a_record_past_the_size_limit(tmp_path, layout):
    huge = json.dumps({"messages": [{"role": "user", "content": "a" * literals.MAX_RECORD_CHARS}]})
    traces, report = read(tmp_path, layout.format(json.dumps(ROWS[0]), huge))
    assert len(traces) == 1 and report["dropped"] == {"too_large": 1}


def test_bytes_that_are_not_utf8_are_not_guessed_at(tmp_path):
    assert read(tmp_path, LINES.encode().replace(b"Sing", b"S\xefng"))[1]["dropped"] == {"bad_encoding": 1}


def test_input_is_never_run(tmp_path):
    row = tiny.LESSONS[4].to_json()
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = (
        f"{{'text': open({str(tmp_path / 'ran')!r}, 'w').name}}"
    )
    assert read(tmp_path, json.dumps([row, ROWS[0]]))[1]["dropped"] == {"unreadable_arguments": 1}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "said"), [("", "no records"), ("a,b\n1,2\n", "not_json"), ('[{"text": "a"}]', "keys are text")]
)
def test_keeping_nothing_is_an_error_and_the_old_output_stays(cli, content, said):
    Path("in.json").write_text(content)
    Path("out.jsonl").write_text("old")
    assert said in cli("convert", "in.json", "-o", "out.jsonl", code=2).err
    assert Path("out.jsonl").read_text() == "old"


def test_the_input_is_never_overwritten(cli):
    tiny.write("in.jsonl", ROWS)
    assert "would be overwritten" in cli("convert", "in.jsonl", "-o", "in.jsonl", code=2).err


def test_reading_step_rows_takes_no_more_memory_for_a_longer_file(tmp_path):
    def peak(count):
        rows = [
            row
            for n in range(count)
            for row in sets.toolbench_rows(
                trace([tiny.WEATHER], user(f"{n} " + "a" * 30_000), *tiny.LESSONS[1].turns[1:])
            )
        ]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        tracemalloc.start()
        assert sum(1 for _ in SourceReader(Ledger(), False).read(resolve(tmp_path / "rows.json")[0])) == count
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(500) < 1.2 * peak(130)
