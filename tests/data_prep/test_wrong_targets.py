"""A step that would teach the wrong thing is mended, or dropped by name."""

import json
from dataclasses import replace

import pytest

from tests.data_prep.depot import (
    ANSWERS,
    ARGUMENTS,
    ASKS,
    CALLS,
    MESSAGES,
    QUESTION,
    RESULT,
    RETURNS,
    STEPS,
    TOOLS,
    TURNS,
    WORDS,
    call,
    chat,
    logged,
    says,
)
from tests.tiny import tool, trace
from tooltune.data_prep.readers.toolbench import RETRY_MARK
from tooltune.data_prep.synth.sets import toolbench_rows
from tooltune.trace import Call, Turn

AS_JSON = json.dumps({"name": "count", "arguments": ARGUMENTS})
TAGGED = f"<tool_call>{AS_JSON}</tool_call>"
BOTH = says(None, tool_calls=[call(), call("price", "c2")])


@pytest.mark.parametrize(
    "row",
    [
        logged([ASKS], says("One moment."), "tool_calls"),
        {"request": chat(ASKS), "response": says([{"type": "text", "text": "One moment."}], stop_reason="tool_use")},
        chat(ASKS, says("One moment.", finish_reason="tool_calls")),
    ],
)
def test_words_before_a_call_that_was_not_logged_are_no_answer(read, row):
    assert read(row)[1]["dropped"] == {"lost_call": 1}


@pytest.mark.parametrize(
    "text",
    [
        "<function=count>\n<parameter=item>\nrivet\n</parameter>\n</function>",
        '<｜DSML｜invoke name="count">',
        '<|channel|>commentary to=functions.count <|message|>{"item":"rivet"}<|call|>',
        "<tool_call>count\n<arg_key>item</arg_key>",
        "<start_function_call>call:count{item:<escape>rivet<escape>}",
        '[TOOL_CALLS]count[ARGS]{"item": "rivet"}',
        "```tool_code\nprint(default_api.count(item='rivet'))\n```",
        "Checking.\n<count>\n<item>rivet</item>\n</count>",
        "Checking.\nrivet\n</parameter>\n</invoke>",
        'Thought: look.\nFunction Name: count\nFunction Input: {"item": "rivet"}',
        "Checking. <use_tool>count</use_tool>",
        '✿FUNCTION✿: count\n✿ARGS✿: {"item": "rivet"}',
        'Sure. <<count>> {"item": "rivet"}',
        'I will run @@count@@{"item": "rivet"}',
        f"<think>I need it.\n{TAGGED}\n</think>",
    ],
)
def test_a_call_in_any_notation_is_never_trained_as_words(read, text):
    assert read(chat(ASKS, says(text)))[1]["dropped"] == {"call_as_text": 1}


def test_a_call_in_the_thought_is_not_taught_as_no_tool_fits(read):
    assert read(chat(ASKS, says("", reasoning_content=TAGGED)))[1]["dropped"] == {"call_as_text": 1}


@pytest.mark.parametrize(
    "text",
    [
        "I can use `count` or price (per item) for that.",
        "The **count** is 72, and the price: 3 [EUR].",
        "The list (truncated) has a field that is (hidden).",
        "Strip the </think> tag, and `</think>` too.",
        "Add them up.\nFinal Answer: 72",
    ],
)
def test_ordinary_words_stay_an_answer(read, text):
    assert read(chat(ASKS, says(text)))[0][0].turns[1] == Turn("assistant", text)


@pytest.mark.parametrize(
    "text",
    [
        "Easy.</think>{}",
        "Easy.\n</think>{}",
        "[THINK]Easy.[/THINK]{}",
        "◁think▷Easy.◁/think▷{}",
        "<seed:think>Easy.</seed:think>\n{}",
        "<think>Easy.</think><answer>{}</answer>",
        "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
        "analysisEasy.assistantfinal{}",
        "Thought: Easy.\nFinal Answer: {}",
    ],
)
def test_a_thought_in_any_marks_is_not_the_answer(read, text):
    (found,), _ = read(chat(*MESSAGES[:3], says(text.format(WORDS))))
    assert found.turns == (*TURNS[:3], replace(TURNS[3], thought="Easy."))


def test_a_whole_run_in_one_reply_becomes_its_steps(read):
    step = f"{TAGGED}\n<tool_response>{RESULT}</tool_response>\n"
    (found,), _ = read(chat(ASKS, says(step + step.replace("count", "price") + WORDS)))
    assert found.turns == (*TURNS[:3], Turn("assistant", calls=(Call("price", ARGUMENTS),)), *TURNS[2:])


def test_a_result_in_the_words_beside_a_call_is_not_trained(read):
    row = chat(ASKS, CALLS | {"content": f"<tool_result>{RESULT}</tool_result>"})
    assert read(row)[1]["dropped"] == {"result_in_reply": 1}


def test_the_thought_about_a_removed_retry_message_goes_with_it(read):
    turns = (
        TURNS[0],
        replace(TURNS[1], thought="That failed, so again."),
        TURNS[2],
        replace(TURNS[3], thought="Done."),
    )
    first, last = toolbench_rows(trace([tool("count", item="string")], *turns))
    first["conversations"].insert(2, {"from": "user", "value": RETRY_MARK})
    (found,), _ = read(first, last)  # The later row has the thought, and no longer the message.
    assert found.turns == (*TURNS[:3], turns[3]) and found.targets == [1, 3]


@pytest.mark.parametrize("key", ["", "call_0"])
def test_results_of_calls_that_share_an_id_are_paired_by_name(read, key):
    results = [{"role": "tool", "tool_call_id": key, "name": name, "content": name} for name in ("price", "count")]
    (found,), _ = read(chat(ASKS, says(None, tool_calls=[call("count", key), call("price", key)]), *results))
    assert [turn.content for turn in found.turns[2:]] == ["count", "price"]


def test_a_call_that_is_logged_twice_was_made_once(read):
    assert read(chat(ASKS, says(None, tool_calls=[call()] * 2), RETURNS, RETURNS, ANSWERS))[0][0].turns == TURNS


@pytest.mark.parametrize(
    "text", ['[{"name": "price", "result": 3}, {"name": "count", "result": 72}]', "[72, 3]", "72\n3"]
)
def test_results_in_one_message_are_parted(read, text):
    (found,), _ = read(chat(ASKS, BOTH, {"role": "tool", "content": text}, ANSWERS))
    assert [turn.content for turn in found.turns[2:4]] == ["72", "3"]


def test_no_answer_is_trained_after_results_that_cannot_be_parted(read):
    (found,), report = read(chat(ASKS, BOTH, {"role": "tool", "content": "72 at 3"}, ANSWERS))
    assert found.targets == [1] and report["steps_dropped"] == {"missing_result": 1}


def test_a_call_is_trained_as_the_reply_had_it_and_not_as_the_history_does(read):
    emptied = says(None, tool_calls=[{"id": "c1", "function": {"name": "count", "arguments": "{}"}}])
    traces, _ = read(logged([ASKS, emptied, RETURNS], ANSWERS), logged([ASKS], CALLS))
    assert [each.turns for each in traces] == [TURNS]


def test_another_conversation_with_the_same_short_id_keeps_its_own_call(read):
    other = says(None, tool_calls=[call(item="nail")])
    traces, _ = read(logged([ASKS, other, RETURNS], ANSWERS), logged([ASKS], CALLS))
    assert sorted(each.turns[1].calls[0].arguments["item"] for each in traces) == ["nail", "rivet"]


@pytest.mark.parametrize(
    "row",
    [
        logged([ASKS | {"content": "redacted-by-litellm"}], CALLS),
        logged([ASKS | {"content": "[REDACTED]"}], CALLS),
        logged([ASKS], says("We have... (litellm_truncated skipped 2210 chars) ...rivets.")),
        logged([ASKS], says("We have a great many... [truncated]")),
        logged([ASKS], says(None, tool_calls=[call(item="[Scrubbed due to 'auth']")])),
        logged([ASKS], says(None, tool_calls=[call(item="<redacted>")])),
    ],
)
def test_a_loggers_marks_are_not_trained(read, row):
    assert read(row)[1]["dropped"] == {"logger_placeholder": 1}


def test_a_result_that_its_own_tool_cut_short_costs_nothing(read):
    assert read(chat(ASKS, CALLS, RETURNS | {"content": "72, 73 [truncated]"}, ANSWERS))[0][0].targets == [1, 3]


@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (ANSWERS, {"tool_choice": "none"}),
        (CALLS, {"tool_choice": "required"}),
        (CALLS, {"tool_choice": {"type": "function", "function": {"name": "count"}}}),
        (CALLS, {"tool_choice": {"type": "any"}}),
        (CALLS, {"function_call": {"name": "count"}}),
        (CALLS, {"toolConfig": {"toolChoice": {"any": {}}}}),
        (CALLS, {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
    ],
)
def test_a_forced_reply_is_no_target(read, reply, settings):
    assert read(logged([ASKS], reply, **settings))[1]["dropped"] == {"forced_choice": 1}


def test_a_forced_reply_is_not_trained_as_the_history_of_the_next_request_either(read):
    (found,), _ = read(logged(*STEPS[0], tool_choice="required"), logged(*STEPS[1], tool_choice={"type": "auto"}))
    assert found.targets == [3]


def test_a_required_call_is_a_choice_where_one_tool_only_answers(read):
    assert read(logged([ASKS], CALLS, tool_choice="required", tools=[*TOOLS, tool("final_answer").to_json()]))[0]


@pytest.mark.parametrize(
    "mark", [{"label": 0}, {"reward": 0.0}, {"reward": -1}, {"resolved": False}, {"success": "FALSE"}]
)
def test_a_row_that_is_marked_as_bad_is_left_out(read, mark):
    rows = [chat(*MESSAGES) | mark, {"tools": TOOLS, "prompt": [ASKS], "completion": [CALLS]} | mark]
    assert read(*rows)[1]["dropped"] == {"marked_invalid": 2}
    assert read(chat(*MESSAGES) | dict.fromkeys(mark, 1))[0]


@pytest.mark.parametrize(
    "row",
    [
        chat(ASKS, {"role": "tool_call", "content": AS_JSON}, rejected_messages=[ASKS, says("A few.")]),
        chat(ASKS, CALLS, rejected_response="A few."),
        {
            "tools": TOOLS,
            "conversations": [{"from": "human", "value": QUESTION}],
            "chosen": {"from": "function_call", "value": AS_JSON},
            "rejected": {"from": "gpt", "value": "A few."},
        },
    ],
)
def test_other_trainers_preference_rows_are_pairs(read, row):
    (found,), _ = read(row)
    assert (found.turns, found.rejected) == (TURNS[:2], Turn("assistant", "A few."))


def test_a_pair_that_differs_only_by_true_and_1_is_kept(read):
    sides = {key: [says(None, tool_calls=[call(item=value)])] for key, value in (("chosen", True), ("rejected", 1))}
    (found,), _ = read({"tools": [tool("count", item="boolean").to_json()], "prompt": [ASKS], **sides})
    assert repr(found.rejected.calls[0].arguments) == "{'item': 1}"


@pytest.mark.parametrize(
    ("text", "step"),
    [(f"<think>Easy.</think>\n{AS_JSON}", {"thought": "Easy."}), (f"Wait.\n{TAGGED}", {"content": "Wait."})],
)
def test_words_or_a_thought_may_stand_before_a_function_call(read, text, step):
    turns = [{"from": "human", "value": QUESTION}, {"from": "function_call", "value": text}]
    assert read({"tools": TOOLS, "conversations": turns})[0][0].turns[1] == replace(TURNS[1], **step)
