import json
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.toolformer_speed import direct_gain, direct_loss
from tests import forked, tiny
from tooltune.config import ModelConfig, TargetConfig, ToolformerConfig
from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.toolformer import annotate, sampling, tools
from tooltune.toolformer.decoding import Caller, CallRules
from tooltune.toolformer.filtering import Filter
from tooltune.toolformer.problems import answer_in
from tooltune.toolformer.texts import Text, read_texts
from tooltune.toolformer.wire import Candidate, Wire

MARKERS = [["[", "->", "]"], ["<API>", "→", "</API>"]]
TEXT = "The [old] van -> carries 37 crates on 14 trips, which is 518 in all."
(CALCULATOR,) = tools.load_tools(ToolformerConfig())


@pytest.fixture(params=MARKERS, ids=["brackets", "tags"])
def wire(request):
    return Wire(tiny.tokenizer(), request.param)


@pytest.fixture(scope="module")
def net():
    return tiny.random_model(vocabulary=900).eval()


def test_the_batched_filter_equals_the_direct_computation(net, wire):
    ids, sieve = wire.encode(TEXT), Filter(net, wire)
    calls = [
        Candidate("Calculator", place, f"{n} * 14", str(n * 14)) for place in (1, 9, 10, len(ids) - 2) for n in (3, 37)
    ]
    asked = [
        (before, call.position) for call in calls for before in ("", wire.written(call), wire.written(call, False))
    ]
    assert sieve.losses(ids, asked) == pytest.approx([direct_loss(net, wire, ids, *pair) for pair in asked], rel=1e-5)
    direct = {call: direct_gain(net, wire, ids, call) for call in calls}
    assert sieve.gains(ids, calls, -99) == pytest.approx(direct, abs=1e-4)
    threshold = sorted(direct.values())[4] - 1e-3
    assert {call for call, gain in sieve.gains(ids, calls, threshold).items() if gain >= threshold} == {
        call for call, gain in direct.items() if gain >= threshold
    }


@torch.no_grad()
def test_positions_and_samples_equal_plain_forward_passes(net, wire, monkeypatch):
    tool = replace(CALCULATOR, k=3, m=2)
    proposer, ids = sampling.Proposer(net, wire, tool, max_call_tokens=3), wire.encode(TEXT)
    proposer.samples(list(proposer.positions(wire.encode("An earlier text of some words."))), 0)
    lead = (
        wire.start
        + wire.encode(f"{wire.in_prompt(tool.prompt, tool.name)}\n\nInput:")
        + (first := wire.encode(" " + wire.decode(ids[:1])))
        + ids[1:]
        + wire.encode("\nOutput:")
        + first
    )

    def after(place, more):
        return net(torch.tensor([lead + ids[1:place] + more])).logits[0].log_softmax(-1)

    size = len(wire.opening)
    chances = {
        place: after(place, wire.opening)[range(-size - 1, -1), wire.opening].sum().exp().item()
        for place in wire.word_starts(ids)
    }
    found = proposer.positions(ids)
    assert found == pytest.approx(dict(sorted(chances.items(), key=lambda pair: -pair[1])[:3]), rel=1e-3, abs=0)
    seen, (bracket,) = [], wire.encode("(")
    monkeypatch.setattr(
        sampling, "sampler", lambda *_, **__: lambda logits, _: seen.append(logits.log_softmax(-1)) or bracket
    )
    assert len(proposer.samples(list(found), 0)) == 6
    wanted = [
        after(place, wire.encode(f" {wire.opener}Calculator") + [bracket] * n)[-1]
        for n in range(3)
        for place in found
        for _ in range(2)
    ]
    assert torch.allclose(torch.stack(seen), torch.stack(wanted), atol=1e-3)


@pytest.mark.real_model
def test_on_the_real_model_a_helpful_call_is_kept_and_an_irrelevant_one_is_not():
    loaded = models.load(ModelSpec(ModelConfig("HuggingFaceTB/SmolLM2-135M"), TargetConfig()))
    wire, start = Wire(loaded.tokenizer, MARKERS[0]), "A ferry carries 37 cars on each of 14 trips, which makes"
    helpful, irrelevant = (
        Candidate("Calculator", len(wire.encode(start)), text, tools.calculator(text)) for text in ("37 * 14", "9 + 80")
    )
    gains = Filter(loaded.model, wire).gains(wire.encode(start + " 518 cars a day."), [helpful, irrelevant], -99)
    assert gains[helpful] >= CALCULATOR.tau_f > gains[irrelevant]


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("400 / 1400", "0.29"),
        ("(2 + 3) x $1,000", "5000"),
        ("0.1 + 0.2", "0.3"),
        ("2 - 5", "-3"),
        ("1 / 0", None),
        ("9 ** 9 ** 9", None),
        ("7", None),
        ("abs(1) + 1", None),
        ("1+" * 200 + "1", None),
    ],
)
def test_the_calculator(text, result):
    assert CALCULATOR.run(text) == result


def test_the_other_tools(tmp_path, monkeypatch):
    (tmp_path / "corpus.txt").write_text("Otters swim. They eat crabs and clams.\nBronze is an alloy.\n")
    calendar, search = tools.load_tools(
        ToolformerConfig(tools=["calendar", "search"], corpus=str(tmp_path / "corpus.txt"))
    )
    assert calendar.run("", "2031-04-09") == "Today is Wednesday, April 9, 2031."
    assert search.run("who eat crabs") == "They eat crabs and clams." and search.run("zebra") is None
    assert (search.tau_s, search.tau_f, search.k, search.m) == (0.05, 1.0, 5, 5)
    monkeypatch.setattr(tools, "TIMEOUT_SECONDS", 0.01)
    assert tools.TextTool("Slow", lambda _: time.sleep(1) or "late", "").run("") is None


def test_decoding_opens_within_the_top_k_runs_the_tool_and_keeps_to_the_limit(wire):
    def written(rank, max_calls):
        caller, out = Caller(wire, CallRules([CALCULATOR], max_calls, top_k=10, max_call_tokens=24)), []
        script = {True: wire.encode(f"Calculator(6 * 7) {wire.arrow}"), False: wire.encode(" 42 and so on")}
        while script[False]:
            if caller._forced:
                out.append(caller(torch.zeros(900), 0))
                continue
            inside = caller._inside is not None
            logits = torch.zeros(900).index_fill(0, torch.arange(880, 880 + rank - 1), 2)
            logits[wire.opening[0]], logits[script[inside][0]] = 1, 3
            out.append(caller(logits, script[inside][0]))
            if out[-1] == script[inside][0]:
                script[inside].pop(0)
        return wire.decode(out)

    called = written(rank=9, max_calls=1)
    assert called == f" {wire.opener}Calculator(6 * 7) {wire.arrow} 42{wire.closer} 42 and so on"
    assert (
        wire.outside_calls(called) == written(rank=10, max_calls=1) == written(rank=1, max_calls=0) == " 42 and so on"
    )


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" 51 dollars, not 3", 51),
        (" 76 - 25 = $51.", 51),
        (" $1,200.50", 1200.5),
        (" 5. So 2 + 2 = 4", 5),
        (" none", None),
    ],
)
def test_the_answer_is_the_first_number_or_the_one_after_the_equals_sign(text, answer):
    assert answer_in(text) == answer


def test_gsm8ks_marks_are_removed(tmp_path):
    (text,), _ = read_texts(
        tiny.write(tmp_path / "a.jsonl", [{"question": "Q?", "answer": "So 4/2 = <<4/2=2>>2.\n#### 2"}])
    )
    assert text.text == "Q?\nSo 4/2 = 2.\nThe answer is 2."


def test_an_empty_text_file_is_refused(cli):
    Path("empty.txt").touch()
    assert "empty.txt is empty" in cli("toolformer", "toolformer.text=empty.txt", code=2).err


ECHO = '''
import os
from tooltune.toolformer.sampling import Proposer

# A random model writes no calls, so these stand in for its samples.
Proposer.samples = lambda self, places, seed: [(at, word) for at in places for word in (str(seed % 97), "bad", None)]

def Echo(text):
    """Input: a b
    Output: a [Echo(b)] b"""
    Echo.count += 1
    if Echo.count == int(os.environ.get("KILL_AT", 0)):
        os.kill(os.getpid(), 9)
    return int(text)

Echo.count, Echo.tau_s, Echo.k = 0, 0.0, 2
'''


def test_a_run_on_two_ranks_or_killed_and_resumed_gives_the_same_annotations(model, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    settings = [
        f"model.name={model}",
        "toolformer.tools=[echo.py:Echo]",
        "toolformer.tau_f=-9",
        "toolformer.limit=5",
        "trainer.max_steps=1",
    ]
    out = forked.run("toolformer", *settings, "output_dir=two", cwd=tmp_path, ranks=2).stdout
    forked.run("toolformer", *settings, "output_dir=killed", cwd=tmp_path, code=-9, KILL_AT="7")
    assert len(tiny.read(tmp_path / "killed/annotations.jsonl")) == 3
    forked.run("toolformer", "resume=killed", cwd=tmp_path, KILL_AT="5")
    rows = tiny.read(tmp_path / "two/annotations.jsonl")
    assert rows == tiny.read(tmp_path / "killed/annotations.jsonl") and rows[0]["text"].count("[Echo(") == 2
    report = json.loads((tmp_path / "two/data_report.json").read_text())
    assert report["tools"]["Echo"]["funnel"] == dict(zip(annotate.FUNNEL, (10, 30, 10, 10), strict=True))
    assert [each["name"] for each in tiny.metrics(tmp_path / "two")["evals"]] == [
        "test-base",
        "test-calls-off",
        "test-calls-on",
    ]
    assert "Loss gains" in out and "Calls of Echo" in (tmp_path / "two/report.html").read_text()


def test_keeping_no_call_is_an_error(cli, model):
    assert (
        "No call was kept"
        in cli("toolformer", f"model.name={model}", "toolformer.limit=1", "output_dir=run", code=1).err
    )
    assert not Path("run/adapter").exists()


@pytest.mark.parametrize(
    ("written", "argument"),
    [
        ("(37 * 14){closer} 518", "37 * 14"),
        ("( (2 + 3) * 4 ){closer}", "(2 + 3) * 4"),
        ("(){closer}", ""),
        ("(37 *\n14){closer}", None),
        (" 37 * 14){closer}", None),
        ("(1" + " + 1" * 40 + "){closer}", None),
    ],
    ids=["plain", "brackets inside", "no input", "two lines", "never opened", "too long"],
)
def test_a_sample_gives_the_input_of_a_whole_call_and_nothing_else(net, wire, monkeypatch, written, argument):
    script = iter(wire.encode(written.format(closer=wire.closer)))
    monkeypatch.setattr(sampling, "sampler", lambda *_, **__: lambda *_: next(script))
    proposer = sampling.Proposer(net, wire, replace(CALCULATOR, k=1, m=1), max_call_tokens=24)
    (place,) = proposer.positions(wire.encode(TEXT))
    assert proposer.samples([place], seed=0) == [(place, argument)]


def test_a_good_sample_is_run_and_written_into_the_text(net, wire, monkeypatch):
    script = iter(wire.encode(f"(37 * 14){wire.closer}"))
    monkeypatch.setattr(sampling, "sampler", lambda *_, **__: lambda *_: next(script))
    tool = replace(CALCULATOR, k=1, m=1, tau_f=-99)
    annotation = annotate.Annotator(net, wire, [tool], ToolformerConfig(), seed=0).annotate(0, Text(TEXT, "line 1"))
    call = f" {wire.opener}Calculator(37 * 14) {wire.arrow} 518{wire.closer}"
    assert annotation.text.count(call) == 1 and annotation.text.replace(call, "") == TEXT
