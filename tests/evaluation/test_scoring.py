import zipfile
from collections import Counter

import pytest

from tests import tiny
from tooltune.envs import bfcl
from tooltune.envs.bfcl import download
from tooltune.envs.bfcl.checker import judge
from tooltune.envs.items import Item
from tooltune.envs.scorers import steps
from tooltune.envs.verdicts import Verdict
from tooltune.errors import UsageError
from tooltune.evaluation import stats
from tooltune.evaluation.stats import compare
from tooltune.store.records import Counts
from tooltune.trace import Call, Reply

PROPERTIES = {"degrees": {"type": "float"}, "offset": {"type": "string"}, "glaze": {"type": "string"}}
KILN = Item(
    "simple_python_0",
    "simple_python",
    (),
    (),
    [{"kiln": {"degrees": [100.0], "offset": ["", "-1.5"], "glaze": ["", "Sea Green"]}}],
    [{"name": "kiln", "parameters": {"properties": PROPERTIES, "required": ["degrees"]}}],
)


def kiln(**arguments):
    return Reply("", (Call("kiln", arguments),))


@pytest.mark.parametrize(
    ("reply", "valid", "error"),
    [
        (kiln(degrees=100, glaze="sea-green", offset="-1.5"), True, None),
        (kiln(degrees=100, offset="15"), True, "wrong number"),
        (kiln(degrees=1000), False, "wrong number"),
        (kiln(degrees=100, glaze="red"), False, "wrong value"),
        (kiln(degrees="100"), False, "wrong type"),
        (kiln(), False, "missing argument"),
        (kiln(degrees=100, fuel="gas"), False, "unknown argument"),
        (Reply("", (Call("oven", {}),)), False, "wrong tool"),
        (Reply("", kiln(degrees=100).calls * 2), False, "wrong number of calls"),
        (Reply("[]", ()), False, "no call"),
        (Reply("Hm", None), False, "format"),
        (Reply("[", None, status="cut_off"), False, "cut off"),
        (Reply("", kiln(degrees=100).calls, status="failed"), False, "failed"),
    ],
)
def test_each_failure_gets_one_kind(reply, valid, error):
    verdict = judge(KILN, reply)
    assert (verdict.valid, verdict.strict, verdict.error) == (valid, error is None, error)


def test_broken_output_passes_irrelevance_only_officially(cli):
    texts = [
        '[{"name":"kiln","arguments":{',
        "[]",
        '[{"name":"kiln","arguments":{}}]',
        '[{"name":"__answer__","arguments":{"text":"No."}}]',
    ]
    tiny.write("p.jsonl", [{"id": f"irrelevance_{number}", "text": text} for number, text in enumerate(texts)])
    out = cli("score", "p.jsonl", "-o", "v.jsonl", "--target", "json").out
    verdicts = [(row["valid"], row["strict"], row["error"]) for row in tiny.read("v.jsonl")]
    assert verdicts == [
        (True, False, "format"),
        (True, True, None),
        (False, False, "needless call"),
        (True, True, None),
    ]
    assert "75.0" in out and "50.0" in out and "BFCL V4, all split" in out


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"id": "nope_1", "calls": []}, "no item nope_1"),
        ({"id": "multiple_1", "text": "[]"}, "--target"),
        ({"calls": []}, "no id"),
    ],
)
def test_score_refuses_what_it_cannot_judge(cli, row, said):
    assert said in cli("score", tiny.write("p.jsonl", [row]), "-o", "v.jsonl", code=2).err


def test_the_split_is_a_fixed_fifth_and_samples_nest():
    data = bfcl.load(None)
    dev, test = ({item.id for item in data.benchmark("all", split, None).items} for split in ("dev", "test"))
    assert not dev & test and len(dev | test) == 3641
    counts = Counter(item.category for item in data.benchmark("non_live", "dev", None).items)
    assert list(counts.values()) == [80, 20, 10, 40, 40, 40, 48]
    small, large = (data.benchmark("python", "dev", limit) for limit in (3, 9))
    assert small.sampled and {item.id for item in small.items} < {item.id for item in large.items} < dev


def test_a_v2_folder(real_data):
    found = bfcl.load(str(real_data / "bfcl-v2")).benchmark(["simple", "java", "javascript"], "all", None)
    assert found.name == "BFCL V2"
    assert Counter(item.category for item in found.items) == {
        "simple_python": 400,
        "simple_java": 100,
        "simple_javascript": 50,
    }


@pytest.mark.parametrize(
    ("name", "said"), [("rest", "four API keys"), ("exec_simple", "retired"), ("paralel", "Did you mean parallel")]
)
def test_categories_that_are_not_scored_say_why(name, said):
    with pytest.raises(UsageError, match=said):
        bfcl.load(None).categories([name])


def test_java_arguments_are_asked_for_as_source_text():
    tools = [each for item in bfcl.load(None).items("simple_java") for each in item.tools]
    assert {spec["type"] for each in tools for spec in each.parameters["properties"].values()} == {"string"}


def test_the_wheel_is_checked_against_its_hash(tmp_path, monkeypatch):
    real = download.wheel()
    (forged := tmp_path / real.name).write_bytes(real.read_bytes())
    with zipfile.ZipFile(forged, "a") as file:
        file.writestr("extra.txt", "changed")
    for name, value in {"TOOLTUNE_CACHE": tmp_path / "cache", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(UsageError, match="wrong SHA-256"):
        download.wheel()
    assert len(bfcl.Bfcl(str(real)).items("multiple")) == 200


def test_the_leaderboards_averages():
    counts = dict.fromkeys(bfcl.NON_LIVE + bfcl.LIVE, (0, 10)) | {
        "simple_python": (90, 100),
        "parallel": (5, 10),
        "live_multiple": (70, 70),
    }
    categories = {
        name: Counts(correct=right, strict=0, total=total, errors={}) for name, (right, total) in counts.items()
    }
    found = stats.averages(categories, "official")
    assert found == pytest.approx(
        {"simple AST": 0.3, "non-live AST": 0.2, "Python mean": 0.35, "irrelevance mean": 0, "live AST": 0.7}
    )
    assert stats.averages({"simple_python": categories["simple_python"]}, "official") == {}


def test_intervals():
    assert stats.wilson(52, 100) == pytest.approx((0.4232, 0.6154), abs=1e-4)
    low, high = stats.paired_interval(gained=10, lost=0, total=100)
    assert 0 < low < 0.1 < high < 0.17


def test_verdicts_are_paired_by_id_over_the_items_that_both_have():
    def verdicts(**errors):
        return [Verdict(name, name[0], not error, not error, error) for name, error in errors.items()]

    before = verdicts(a1="format", a2=None, b1="no call", c1=None)
    after = verdicts(b1=None, a2="wrong tool", a1=None, d1=None)
    found = compare(before, after)
    assert {name: (each.items, each.difference) for name, each in found.items()} == {
        "a": (2, 0),
        "b": (1, 1),
        "all items": (3, 1 / 3),
    }
    assert (found["a"].errors_mended, found["a"].errors_made) == ({"format": 1}, {"wrong tool": 1})
    assert compare(before, verdicts(z1=None)) == {}


def test_own_traces_give_match_names_and_f1():
    (item,) = steps.benchmark(tiny.LESSONS[2:3], None).items
    oslo, rome = tiny.LESSONS[2].turns[1].calls
    assert steps.judge(item, Reply("", (rome, oslo))).strict
    half = steps.judge(item, Reply("", (oslo, Call("weather", {"city": "Bern"}))))
    assert (half.error, half.measures) == ("wrong value", {"tool_name_accuracy": 1.0, "argument_f1": 0.5})


@pytest.mark.parametrize(
    "wanted, made, error",
    [
        ({}, {"remote": "origin"}, None),
        ({"remote": "origin", "force": False}, {}, None),
        ({}, {"remote": "fork"}, "unknown argument"),
        ({"remote": "fork"}, {"force": False}, "missing argument"),
        ({"remote": "fork"}, {"remote": "origin"}, "wrong value"),
        ({"force": False}, {"force": True}, "wrong value"),
        ({}, {"force": 0}, "unknown argument"),
    ],
)
def test_an_argument_that_is_left_out_has_its_default(wanted, made, error):
    optional = {"remote": {"type": "string", "default": "origin"}, "force": {"type": "boolean", "default": False}}
    trace = tiny.trace([tiny.tool("push", required=[], **optional)], tiny.user("Push."), tiny.calls(("push", wanted)))
    (item,) = steps.benchmark([trace], None).items
    verdict = steps.judge(item, Reply("", (Call("push", made),)))
    assert (verdict.error, verdict.measures["argument_f1"]) == (error, 0.0 if error else 1.0)


def test_scores_are_printed_on_a_terminal_that_has_only_ascii(tmp_path):
    tiny.write(tmp_path / "predictions.jsonl", [{"id": "irrelevance_1", "calls": []}])
    assert "100.0" in tiny.run("score", "predictions.jsonl", cwd=tmp_path, PYTHONIOENCODING="ascii").stdout
