import json
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given

from tests import strategies, tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.readers.sharegpt import TOOLACE_MARK
from tooltune.data_prep.readers.toolbench import RETRY_MARK
from tooltune.data_prep.synth import sets
from tooltune.messages.literals import python_literal
from tooltune.trace import Call, Turn


def functions(sample):
    return [each.to_json()["function"] for each in sample.tools]


def as_legacy(sample):
    def message(turn):
        if turn.calls:
            return {
                "role": "Assistant",
                "function_call": {"name": turn.calls[0].name, "arguments": json.dumps(turn.calls[0].arguments)},
            }
        return {
            "role": turn.role.replace("tool", "function").upper(),
            "content": [{"type": "text", "text": turn.content}],
        }

    return {"functions": functions(sample), "messages": list(map(message, sample.turns))}


def as_sharegpt(sample):
    names = {"user": "human", "assistant": "gpt", "tool": "observation"}
    turns = [
        ("function_call", json.dumps([c.to_json() for c in t.calls])) if t.calls else (names[t.role], t.content)
        for t in sample.turns
    ]
    return {
        "conversations": [{"from": role, "value": text} for role, text in turns],
        "tools": json.dumps(functions(sample)),
    }


def as_hermes(sample):
    system = (
        "Signatures are within <tools> </tools> "
        f"tags.\n<tools>\n{json.dumps([each.to_json() for each in sample.tools])}\n</tools>"
    )
    turns = [{"from": "system", "value": system}]
    for turn in sample.turns:
        text = (
            "\n".join(f"<tool_call>\n{json.dumps(call.to_json())}\n</tool_call>" for call in turn.calls) or turn.content
        )
        turns.append(
            {"from": turn.role, "value": f"<tool_response>\n{text}\n</tool_response>" if turn.role == "tool" else text}
        )
    return {"conversations": turns}


def as_toolace(sample):
    def written(call):
        return f"{call.name}({', '.join(f'{key}={json.dumps(value)}' for key, value in call.arguments.items())})"

    turns = [
        {"from": t.role, "value": f"[{', '.join(map(written, t.calls))}]" if t.calls else t.content}
        for t in sample.turns
    ]
    return {
        "system": f"Here is a {TOOLACE_MARK}:\n{json.dumps(functions(sample))}. \nNO other text MUST be included.",
        "conversations": turns,
    }


def as_glaive(sample):
    def said(turn):
        if turn.calls:
            name, arguments = turn.calls[0].name, json.dumps(turn.calls[0].arguments)
            return f"""ASSISTANT: <functioncall> {{"name": "{name}", "arguments": '{arguments}'}} <|endoftext|>"""
        return {"user": "USER", "assistant": "ASSISTANT", "tool": "FUNCTION RESPONSE"}[turn.role] + f": {turn.content}"

    listed = "\n\n".join(json.dumps(each, indent=4) for each in functions(sample))
    return {"system": f"SYSTEM: Use them if required -\n{listed}", "chat": "\n\n\n".join(map(said, sample.turns))}


def as_xlam(sample):
    return {
        "query": sample.query,
        "tools": json.dumps(functions(sample)),
        "answers": json.dumps([c.to_json() for c in sample.turns[1].calls]),
    }


def shape(sample):
    return json.dumps(
        [functions(sample), [[turn.role, [call.to_json() for call in turn.calls]] for turn in sample.turns]],
        sort_keys=True,
    )


@pytest.mark.parametrize(
    "write", [lambda each: each.to_json(), as_legacy, as_sharegpt, as_hermes, as_toolace, as_glaive, as_xlam]
)
def test_each_reader_gives_back_what_was_written(write, tmp_path):
    @strategies.seeded
    @given(strategies.traces(most_calls=1 if write in (as_legacy, as_glaive) else 2))
    def check(sample):
        words = [
            replace(turn, content="Done.") if turn.role == "assistant" and turn.content else turn
            for turn in sample.turns
        ]
        sample = replace(sample, turns=tuple(words[:2] if write is as_xlam else words))
        (found,), report = read_traces(tiny.write(tmp_path / "in.jsonl", [write(sample)]))
        assert shape(found) == shape(sample) and found.query.strip() == sample.query.strip()
        assert not report["steps_dropped"]

    check()


@strategies.seeded
@given(strategies.typed(), strategies.text)
def test_a_python_repr_reads_back(pair, text):
    value = [*pair, text + "it's True", None, {text: '"None"'}]
    assert repr(python_literal(repr(value))) == repr(value)


def test_no_damaged_record_crashes_or_goes_uncounted(tmp_path):
    rng, sample = Random(0), tiny.LESSONS[0]
    writers = [as_legacy, as_sharegpt, as_hermes, as_toolace, as_glaive, as_xlam, lambda each: each.to_json()]
    rows = [write(sample) for write in writers] + list(sets.toolbench_rows(sample))

    def damaged(value):
        if rng.random() < 0.04:
            return rng.choice([None, 3, [], {}, "", "[", [None], {"a": {}}, True, str(value)[: rng.randrange(200)]])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items() if rng.random() > 0.02}
        return list(map(damaged, value)) if isinstance(value, list) else value

    traces, report = read_traces(
        tiny.write(tmp_path / "in.jsonl", rows + [damaged(rng.choice(rows)) for _ in range(3000)])
    )
    assert report["read"] == 3000 + len(rows) == report["kept"] + sum(report["dropped"].values())
    assert read_traces(tiny.write(tmp_path / "again.jsonl", traces))[0] == traces


@pytest.mark.parametrize(
    ("write", "key"),
    [(as_hermes, "conversations"), (as_toolace, "system"), (as_glaive, "system"), (None, "conversations")],
)
def test_only_known_boilerplate_is_cut_from_a_system_prompt(tmp_path, write, key):
    sample = trace([WEATHER], user("Tomorrow?"), calls(("weather", {"city": "Oslo"})))
    row = write(sample) if write else next(sets.toolbench_rows(sample))
    holder, field = (row, key) if key == "system" else (row[key][0], "value")
    holder[field] = "The current time is 2031-04-09 10:00:00." + holder[field].removeprefix("SYSTEM:")
    (found,), _ = read_traces(tiny.write(tmp_path / "in.jsonl", [row]))
    assert found.turns == (Turn("system", "The current time is 2031-04-09 10:00:00."), *sample.turns)


@pytest.mark.parametrize(
    ("known", "other"),
    [("in JSON format", "in YAML format"), ("NO other", "Put it in the format of <Fn|<k|v>>\nNO other")],
)
def test_toolaces_other_notations_are_dropped_by_name(tmp_path, known, other):
    row = as_toolace(tiny.LESSONS[1])
    rows = [row, {**row, "system": row["system"].replace(known, other)}]
    assert read_traces(tiny.write(tmp_path / "in.jsonl", rows))[1]["dropped"] == {"unknown_notation": 1}


def test_step_rows_join_wherever_they_stand(tmp_path):
    originals = list(sets.traces("calculator", 20, 0))
    rows = [row for each in originals for row in sets.toolbench_rows(each)]
    Random(0).shuffle(rows)
    traces, report = read_traces(tiny.write(tmp_path / "rows.json", rows + rows[:3]))
    assert {repr(each.turns) for each in traces} == {repr(each.turns) for each in originals}
    assert (report["kept"], report["steps"], report["dropped"]) == (len(rows), len(rows), {"duplicate": 3})


def test_a_step_with_no_row_is_history_and_a_shared_step_is_a_target_once(tmp_path):
    start = (
        user("Go"),
        calls(("weather", {"city": "a"})),
        Turn("tool", "1"),
        calls(("weather", {"city": "b"})),
        Turn("tool", "2"),
    )
    one, two = (list(sets.toolbench_rows(trace([WEATHER], *start, Turn("assistant", end)))) for end in "xy")
    traces, _ = read_traces(tiny.write(tmp_path / "rows.json", [one[2], two[2], one[1]]))
    assert [each.targets for each in traces] == [[3, 5], [5]]


def step_rows(*steps):
    """ToolBench rows whose assistant turns are given as text."""
    turns = next(sets.toolbench_rows(tiny.LESSONS[1]))["conversations"][:2]
    for step in steps:
        turns = [*turns, {"from": "user" if step.startswith(RETRY_MARK) else "assistant", "value": step}]
        if not step.startswith(RETRY_MARK):
            yield {"conversations": turns}
            turns = [*turns, {"from": "function", "value": "result"}]


def test_bad_steps_are_not_targets_and_the_good_ones_stay(tmp_path):
    rows = step_rows(
        'Thought: Use\nAction: x\nAction Input: here\nAction: weather\nAction Input: {"city": "a" // why\n}',
        "Thought:\nAction: invalid_hallucination_function_name\nAction Input: {}",
        'Thought:\nAction: weather\nAction Input: {"city": "cut',
        'Thought:\nAction: weather\nAction Input: {"city": "b"}',
        'Thought:\nAction: Finish\nAction Input: {"return_type": "give_up_and_restart"}',
    )
    (found,), report = read_traces(tiny.write(tmp_path / "rows.json", rows))
    assert [found.turns[index].calls for index in found.targets] == [
        (Call("weather", {"city": city}),) for city in "ab"
    ]
    assert found.turns[1].thought == "Use\nAction: x\nAction Input: here"
    assert report["dropped"] == {"unknown_tool": 1, "unreadable_arguments": 1, "give_up": 1}


def test_retry_messages_go_unless_asked_for(cli, tmp_path):
    tiny.write("rows.json", step_rows(RETRY_MARK + ".", 'Thought:\nAction: weather\nAction Input: {"city": "a"}'))
    for flags, present in (([], False), (["--keep-retries"], True)):
        cli("convert", "rows.json", "-o", "out.jsonl", *flags)
        assert (RETRY_MARK in (tmp_path / "out.jsonl").read_text()) is present


def test_stabletoolbench_tool_calls_may_lack_content(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "a"}'}}
    finish = {"function": {"name": "Finish", "arguments": '{"return_type": "give_answer", "final_answer": "Sun."}'}}
    messages = [
        {"role": "system", "content": "You are AutoGPT"},
        {"role": "user", "content": "\nGo\nBegin!\n"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sun"},
        {"role": "assistant", "content": "I know now."},
        {"role": "assistant", "content": "So:", "tool_calls": [finish]},
    ]
    answer = {"valid_data": True, "function": [WEATHER.to_json()], "train_messages": [messages[:n] for n in (3, 5, 6)]}
    (found,), _ = read_traces(tiny.write(tmp_path / "a.json", [{"answer_generation": answer}]))
    assert found.turns == (
        user("Go"),
        calls(("weather", {"city": "a"})),
        Turn("tool", "sun"),
        Turn("assistant", "Sun.", thought="I know now.\nSo:"),
    )


def test_results_are_put_in_the_order_of_their_calls(tmp_path):
    row = tiny.LESSONS[2].to_json()
    row["messages"] += [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"result {n}"} for n in (1, 0)]
    (found,), _ = read_traces(tiny.write(tmp_path / "a.jsonl", [row]))
    assert [turn.content for turn in found.turns[2:]] == ["result 0", "result 1"]


def test_seal_tools_are_joined_by_name_and_dependent_calls_wait(tmp_path):
    spec = {
        "api_description": "Finds.",
        "parameters": {"q": {"type": "str"}},
        "required": ["q"],
        "responses": {"id": {}},
    }
    tiny.write(tmp_path / "tool.jsonl", [{"api_name": name, **spec} for name in "fg"])
    calling = [
        {"api": "f", "parameters": {"q": "a"}, "responses": ["API_call_0"]},
        {"api": "g", "parameters": {"q": "API_call_0"}, "responses": []},
    ]
    (found,), _ = read_traces(tiny.write(tmp_path / "dev.jsonl", [{"query": "Go", "calling": calling}]))
    assert found.turns[1:] == (
        calls(("f", {"q": "a"})),
        Turn("tool", '{"id": "API_call_0"}'),
        calls(("g", {"q": "API_call_0"})),
    )


@pytest.mark.parametrize(
    ("name", "read", "kept"),
    [
        ("toolbench/rows.json", 50, 45),
        ("toolbench/answer", 15, 13),
        ("stabletoolbench", 3, 2),
        ("xlam", 987, 976),
        ("seal-tools", 1400, 1390),
        ("glaive", 300, 265),
        ("openai", 86, 86),
        ("toolace", 839, 837),
        ("taskmaster", 924, 924),
        ("retail", 156, 156),
        ("responses", 5, 4),
    ],
)
def test_real_sets_convert_with_every_record_explained_and_then_stay_the_same(
    cli, real_data, tmp_path, name, read, kept
):
    cli("convert", real_data / name, "-o", "one.jsonl", "--report", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["read"], report["kept"], sum(report["dropped"].values())) == (read, kept, read - kept)
    assert read == kept or sum(row["scope"] == "record" for row in tiny.read("one.rejects.jsonl")) == read - kept
    cli("convert", "one.jsonl", "-o", "two.jsonl", "--report", "report.json")
    assert (tmp_path / "one.jsonl").read_bytes() == (tmp_path / "two.jsonl").read_bytes()
    assert json.loads((tmp_path / "report.json").read_text())["repaired"] == {}


def test_raw_files_hold_the_calls_of_the_rows_and_more_thoughts(real_data):
    rows, raw = (read_traces(real_data / "toolbench" / name)[0] for name in ("rows.json", "answer"))
    assert sorted(map(shape, rows)) == sorted(map(shape, raw))
    thoughts = [sum(bool(turn.thought) for each in traces for turn in each.turns) for traces in (rows, raw)]
    assert thoughts[1] > thoughts[0]
    assert not any(
        mark in json.dumps(each.to_json())
        for each in rows + raw
        for mark in ("AutoGPT", "subfunction", "Begin!", RETRY_MARK)
    )
