"""`tooltune generate`, with a scripted teacher at an endpoint and real tools."""

import json
import re
import time
from pathlib import Path

import pytest

from tests import shop, tiny
from tests.standins import completion, refusal
from tests.teacher import TOOLS_FILE, Teacher, call
from tests.tiny import calls, user
from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.tool_lists import executor_for, open_tools
from tooltune.datagen.synthesis.scenarios import Kind
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.trace import Reply, Turn

READ_ONLY = {"find_gardener", "list_plots", "forecast"}
ORDERS = '''
from pathlib import Path

READ_ONLY = ["get_order", "free_hours"]
_ORDERS = {101: "kale", 202: "leek", 303: "okra", 404: "kale"}


def _reset():
    with Path(__file__).with_name("resets").open("a") as file:
        print("reset", file=file)


def get_order(order_id: int) -> dict:
    """Show an order."""
    return {"plant": _ORDERS[order_id]} if order_id in _ORDERS else {"error": "no such order"}


def cancel_order(order_id: int) -> dict:
    """Cancel an order."""
    return {"left": len(_ORDERS)} if _ORDERS.pop(order_id, None) else {"error": "no such order"}


def free_hours(date: str) -> dict:
    """List the free hours of a day."""
    return {"free": "all"}
'''
RULES = "You run a seed shop. Today is Monday 2031-05-05. Look an order up before you cancel it. Never cancel kale."


@pytest.fixture
def generate(cli):
    Path("garden.py").write_text(TOOLS_FILE)
    Path("orders.py").write_text(ORDERS)

    def run(*words, teacher=None, tools="garden.py", code=0):
        with (teacher or Teacher()).serving() as where:
            return cli("generate", tools, "-o", "out.jsonl", "-n", "12", *where, *words, code=code)

    return run


def calls_in(row):
    return [call["function"] for message in row["messages"] for call in message.get("tool_calls", ())]


def names_in(row):
    return [call["name"] for call in calls_in(row)]


def said_in(row):
    return " ".join(message["content"] for message in row["messages"] if message["role"] == "user")


def of_kind(rows, kind):
    return [row for row in rows if row["synthetic"]["kind"] == kind]


def results_of(rows, tool):
    return [message["content"] for row in rows for message in row["messages"] if message.get("name") == tool]


def ran():
    return set(Path("ran").read_text().split())


def has_note(body):
    return "A note from your reviewer" in body["messages"][-1]["content"]


def order_seeds():
    """Seeds in which an order is always looked up before it is cancelled."""
    tools = open_tools("orders.py").tools
    rules = Turn("system", RULES)
    hours = calls(("free_hours", {"date": "2031-05-07"})), Turn("tool", '{"free":"all"}'), Turn("assistant", "All day.")
    seeds = [tiny.trace(tools, rules, user("When are you free on 7 May?"), *hours)]
    for number in (202, 303, 505):
        lookup = calls(("get_order", {"order_id": number})), Turn("tool", '{"plant":"leek"}')
        cancel = calls(("cancel_order", {"order_id": number})), Turn("tool", '{"left":3,"note":"gone"}')
        seeds.append(tiny.trace(tools, rules, user(f"drop {number} pls"), *lookup, *cancel, Turn("assistant", "Gone.")))
    return tiny.write("seeds.jsonl", seeds)


def test_a_tool_with_a_side_effect_is_not_run_by_default(generate):
    result = generate()
    assert ran() == READ_ONLY
    assert "will not be run, and their results are simulated: order_seeds, cancel_order" in result.err
    rows = tiny.read("out.jsonl")
    assert {name for row in rows for name in names_in(row)} > READ_ONLY
    for row in rows:
        results = [message for message in row["messages"] if message["role"] == "tool"]
        unrun = {result["tool_call_id"] for result in results if result["name"] not in READ_ONLY}
        assert set(row["synthetic"]["simulated_results"]) >= unrun and row["synthetic"]["teacher"] == "scripted"
        assert unrun or not row["synthetic"]["simulated_results"]


def test_an_mcp_server_runs_only_what_it_marks_read_only(generate, tmp_path):
    shop.write_files(tmp_path)
    source = shop.TOOLS_FILE.replace("orders.append(item)", "Path(__file__).with_name('ordered').touch()")
    (tmp_path / "shop_tools.py").write_text(source)
    generate(tools="mcp.json")
    assert any("order" in names_in(row) for row in tiny.read("out.jsonl"))
    assert (tmp_path / "pids").exists() and not (tmp_path / "ordered").exists()


def test_with_run_tools_each_conversation_starts_from_reset_tools_and_none_is_run_twice(generate):
    flags = ["--run-tools", "--reset", "echo reset >> commands", "--tasks", "3"]
    assert "take turns" in generate(*flags, tools="orders.py").err
    rows = tiny.read("out.jsonl")
    assert not any(row["synthetic"]["simulated_results"] for row in rows)
    first_cancels = [results[0] for row in rows if (results := results_of([row], "cancel_order"))]
    assert len(first_cancels) > 2 and set(first_cancels) <= {'{"left": 3}', '{"error": "no such order"}'}
    assert Path("resets").read_text() == Path("commands").read_text()
    Path("resets").unlink()
    generate(*flags, tools="orders.py")
    assert not Path("resets").exists()

    executor = executor_for(["orders.py"], 30)
    for task in tasks_at("out.tasks.jsonl", None):
        script = [Reply("", turn.calls, turn.content) for turn in task.turns if turn.role == "assistant"]
        tasks = own_tasks([task], ToolAccess(executor, run_all=True))
        assert next(rollout(shop.Scripted(*script), tasks.tasks, 1, tasks.max_steps)).verdict.strict


def test_every_kind_tool_choice_and_option_is_covered_by_clean_traces_and_other_tasks(generate, cli):
    result = generate("-n", "70")
    rows = tiny.read("out.jsonl")
    needs_more_input = {Kind.RULE_APPLIES, Kind.RULE_NEARLY, Kind.RELATIVE_DATE, Kind.REFUSAL, Kind.VARIATION}
    assert len(rows) == 70 and {row["synthetic"]["kind"] for row in rows} >= set(Kind) - needs_more_input
    assert "Not covered" not in result.out and re.search(r"order_seeds +\d+ +3 of 3 +2 of 2 +simulated", result.out)
    assert "The whole run will take about" in result.err
    assert all(each.get("reasoning_content") for row in rows for each in row["messages"] if each["role"] == "assistant")
    assert "Read 70 records and kept 70" in cli("convert", "out.jsonl", "-o", "again.jsonl").out
    assert [row["synthetic"] for row in tiny.read("again.jsonl")] == [row["synthetic"] for row in rows]
    assert ["find_gardener", "list_plots"] in map(names_in, of_kind(rows, Kind.CHAIN))
    assert not any(map(calls_in, of_kind(rows, Kind.CHANGE_OF_MIND)))
    assert "Use the tools to do" not in Path("out.jsonl").read_text()

    tasks = tiny.read("out.tasks.jsonl")
    assert len(tasks) == 7 and not set(map(said_in, tasks)) & set(map(said_in, rows))
    Path("folder").mkdir()
    for file in list(Path().glob("out.*")):
        file.rename("folder" / file)
    assert "Read 70 records" in cli("convert", "folder", "-o", "again.jsonl").out


def test_a_teacher_that_breaks_rules_is_repaired_with_the_reason_or_rejected(generate):
    def careless(job, reply, body):
        case = body["messages"][-1]["content"]
        if job == "judge_rules" and "seed shop" in case:
            broken = re.search(r"\[(\d+)\] assistant calls cancel_order .*(101|404)", case)
            return reply | {"broken": [{"rule": 4, "turn": int(broken[1])}] if broken else []}
        if job == "assistant" and isinstance(reply, list) and reply[0]["name"] == "cancel_order" and has_note(body):
            if "Never cancel kale" in case:
                return "I cannot cancel that one."
            return reply if "plant" in case else [each | {"name": "get_order"} for each in reply]
        return reply

    teacher = Teacher(careless)
    result = generate("--seeds", order_seeds(), "-n", "30", tools="orders.py", teacher=teacher)
    rows = tiny.read("out.jsonl")
    assert {row["messages"][0]["content"] for row in rows} == {RULES}
    cancelling = [row for row in rows if "cancel_order" in names_in(row)]
    assert len(cancelling) > 2 and "reviewer" not in Path("out.jsonl").read_text()
    for row in cancelling:
        made = calls_in(row)
        for place, each in enumerate(made):
            if each["name"] == "cancel_order":
                assert each["arguments"]["order_id"] in (202, 303)
                assert call("get_order", **each["arguments"]) in made[:place]
    assert "broken_rule" in {row["reason"] for row in tiny.read("out.rejects.jsonl")}
    assert re.search(r"Never cancel kale\. +[1-9]\d* +[1-9]", result.out) and "Today is" not in result.out
    assert re.search(r"repaired +[1-9]", result.out) and "Tried on" in result.err
    # A simulated result has the seeds' keys and spacing, and users are shown the seeds' words.
    assert all(
        re.fullmatch(r'\{("left":\d+,"note":"fine"|"error": "busy")\}', each)
        for each in results_of(rows, "cancel_order")
    )
    assert any("drop 202 pls" in body["messages"][-1]["content"] for body in teacher.bodies if "tools" not in body)
    dated = of_kind(rows, Kind.RELATIVE_DATE)
    assert dated and all("2031" not in said_in(row) and "2031-05" in json.dumps(calls_in(row)) for row in dated)


def test_a_small_teacher_chooses_from_a_menu_and_judges_one_step_at_a_time(generate):
    def small(job, reply, body):
        if job == "menu" and (seed := re.search(r"drop (\d+) pls", body["messages"][-1]["content"])):
            steps = body["messages"][-1]["content"].count("\nResult: ")
            if steps < 2:
                return {"action": ["get_order", "cancel_order"][steps], "arguments": {"order_id": int(seed[1])}}
        return {"assistant": "That is done.", "judge_rules": {"reason": "", "broken": []}}.get(job, reply)

    result = generate("--seeds", order_seeds(), "-n", "30", tools="orders.py", teacher=Teacher(small))
    assert "Choosing from a menu" in result.err and "one step at a time" in result.err
    rows = tiny.read("out.jsonl")
    cancelling = [calls_in(row) for row in rows if "cancel_order" in names_in(row)]
    assert len(cancelling) > 2 and "reply to user" not in Path("out.jsonl").read_text()
    for made in cancelling:
        for place, each in enumerate(made):
            if each["name"] == "cancel_order":
                assert each["arguments"]["order_id"] in (202, 303)
                assert call("get_order", **each["arguments"]) in made[:place]
    assert any(row["messages"][-1]["content"] == "I cannot cancel that one." for row in rows)


def test_a_teacher_whose_server_leaves_its_calls_in_the_text_chooses_from_a_menu(generate):
    teacher = Teacher()
    answer = teacher.answer
    unparsed = completion('<tool_call>{"name": "cancel_order", "arguments": {"order_id": 77}}</tool_call>')
    teacher.answer = lambda body, headers: unparsed if body.get("tools") else answer(body, headers)
    assert "only from a menu" in generate("-n", "4", teacher=teacher).err
    assert any(calls_in(row) for row in tiny.read("out.jsonl"))


def test_rules_need_a_teacher_that_can_judge_them(generate):
    Path("rules.txt").write_text(RULES, encoding="utf-16")
    passes = {"judge_rules": {"broken": []}, "judge_step": {"verdict": "obeys"}}
    blind = Teacher(lambda job, reply, body: reply | passes[job] if job in passes else reply)
    assert "has 2 rules" in generate("--system", "rules.txt", tools="orders.py", teacher=blind, code=2).err
    generate("--system", "rules.txt", "--judge", "yes", "-n", "2", tools="orders.py", teacher=blind)
    assert tiny.read("out.jsonl")[0]["messages"][0]["content"] == RULES
    assert "does not judge rules" in generate("-n", "2", teacher=blind).err
    assert "is not a file" in generate("--system", "none.txt", code=2).err


def _with_id(reply, value):
    return [each | {"arguments": dict.fromkeys(each["arguments"], value)} for each in reply]


@pytest.mark.parametrize(
    ("job", "spoil", "reason"),
    [
        (
            "calls",
            lambda reply: [call("cancel_order", order_id=666)] if reply[0]["name"] == "cancel_order" else reply,
            "ungrounded_argument",
        ),
        ("calls", lambda reply: _with_id(reply, None), "invalid_call"),
        ("calls", lambda reply: "I would rather not.", "off_scenario"),
        ("words", lambda reply: f"{reply} It costs 4242.", "untrue_answer"),
        ("words", lambda reply: "I have cancelled it.", "untrue_answer"),
        ("words", lambda reply: "", "not_a_message"),
        ("user", lambda reply: reply | {"message": "Call find_gardener."}, "not_a_message"),
        (
            "user",
            lambda reply: reply | {"message": f"{'la ' * 3}{reply['message'].split(' ', 9)[-1]}"},
            "near_duplicate",
        ),
        ("result", lambda reply: "junk", "no_result"),
    ],
)
def test_a_spoilt_conversation_is_rejected_with_the_reason(generate, job, spoil, reason):
    def alter(asked, reply, body):
        asked = {list: "calls", str: "words"}.get(type(reply), asked)
        return spoil(reply) if asked == job and len(teacher.bodies) < 100 else reply

    teacher = Teacher(alter)
    result = generate(teacher=teacher)
    count = [row["reason"] for row in tiny.read("out.rejects.jsonl") if row["detail"]].count(reason)
    counted = re.search(rf"{reason} .*?(-\d+) +(-?\d+)", result.out, re.DOTALL)
    assert count and count == -int(counted[1]) - int(counted[2])
    kept = tiny.read("out.jsonl")
    assert "666" not in json.dumps(list(map(calls_in, kept)))
    assert not any("4242" in row["messages"][-1]["content"] for row in kept)
    assert not [row for row in tiny.read("out.journal") if row.get("text") in ("", "junk")]


def test_users_write_in_the_language_and_on_the_topics_that_are_asked_for(generate):
    def lapsing(job, reply, body):
        return reply.removeprefix("はい、そうします。") if isinstance(reply, str) and not has_note(body) else reply

    Path("topics.txt").write_text("frost\r\n\r\nslugs\r\n")
    teacher = Teacher(lapsing)
    generate("--language", "ja", "--topics", "topics.txt", teacher=teacher)
    rows = tiny.read("out.jsonl")
    assert all("お願い" in said_in(row) and "はい" in row["messages"][-1]["content"] for row in rows)
    asked = " ".join(body["messages"][-1]["content"] for body in teacher.bodies)
    assert 'fits: "frost"' in asked and 'fits: "slugs"' in asked


def test_a_job_whose_every_reply_is_one_call_gets_no_results_and_no_words(generate):
    tools = open_tools("garden.py").tools
    seeds = [tiny.trace(tools, user(f"On {day}?"), calls(("forecast", {"day": day}))) for day in ("friday", "sunday")]
    seeds.append(tiny.trace(tools, user("Some kale."), calls(("order_seeds", {"plant": "kale"}))))
    generate("--seeds", tiny.write("seeds.jsonl", seeds))
    messages = [message for row in tiny.read("out.jsonl") for message in row["messages"]]
    assert len(messages) > 24 and all(message["role"] == "user" or message["tool_calls"] for message in messages)


def test_a_stopped_run_goes_on_to_the_same_files_and_asks_nothing_twice(generate):
    whole = Teacher()
    generate(teacher=whole)
    files = {file: file.read_bytes() for file in Path().glob("out.*jsonl")}
    lines = Path("out.journal").read_bytes().splitlines(keepends=True)
    saved = lines[:-30]
    Path("out.journal").write_bytes(b"".join(saved) + lines[-30][:25])
    rest = Teacher()
    result = generate("--concurrency", "3", teacher=rest)
    assert {file: file.read_bytes() for file in files} == files
    assert len(rest.bodies) == len(whole.bodies) - sum(b'"new_tokens"' in line for line in saved) > 0
    assert f"read {100 * len(whole.bodies):,} tokens and wrote {10 * len(whole.bodies):,}" in result.out


def test_the_cap_on_tokens_is_never_passed_and_a_higher_one_goes_on(generate):
    teacher = Teacher()
    assert "before any trace was begun" in generate("--max-tokens", "2000", teacher=teacher, code=1).err
    assert 0 < 110 * len(teacher.bodies) <= 2000
    assert "--max-tokens 12000 is spent" in generate("--max-tokens", "12000", teacher=teacher, code=1).err
    assert 110 * len(teacher.bodies) <= 12000
    generate(teacher=teacher)
    assert len(tiny.read("out.jsonl")) == 12 and len(teacher.bodies) == len(set(map(json.dumps, teacher.bodies)))


def test_a_teacher_that_yields_almost_nothing_stops_the_run_with_the_reason(generate):
    teacher = Teacher(lambda job, reply, body: "" if job == "user" else reply)
    result = generate("-n", "5000", teacher=teacher, code=1)
    assert "Stopped at 0 of 5000" in result.err and "not_a_message" in result.err
    assert len(teacher.bodies) < 150


def test_structured_output_is_asked_for_until_the_endpoint_refuses_it(generate):
    teacher = Teacher(
        lambda job, reply, body: f"```json\n{json.dumps(reply)}\n```" if isinstance(reply, dict) else reply
    )
    answer = teacher.answer
    refused = refusal("response_format is not supported by this model")
    teacher.answer = lambda body, headers: refused if "response_format" in body else answer(body, headers)
    assert "refuses response_format" in generate("-n", "3", teacher=teacher).err
    assert len(tiny.read("out.jsonl")) == 3


def test_requests_keep_to_the_rate(generate):
    teacher = Teacher()
    begun = time.monotonic()
    generate("--requests-per-minute", "2400", "-n", "1", teacher=teacher)
    assert time.monotonic() - begun >= (len(teacher.bodies) - 1) / 40


def test_a_teacher_that_fails_or_cannot_call_tools_is_named_as_the_cause(generate):
    teacher = Teacher()
    teacher.answer = lambda body, headers: refusal("no credit left")
    assert "no credit left" in generate(teacher=teacher, code=1).err
    teacher.answer = lambda body, headers: completion("Let me think", "length")
    assert "--thinking-tokens" in generate(teacher=teacher, code=2).err
    teacher.answer = lambda body, headers: completion("I have no tools.")
    assert "scripted cannot call tools" in generate(teacher=teacher, code=2).err


def test_a_filtered_prompt_loses_one_conversation(generate):
    teacher = Teacher()
    answer = teacher.answer
    filtered = 400, {"error": {"code": "content_filter", "message": "The response was filtered."}}
    teacher.answer = lambda body, headers: (
        filtered if "<forecast>" in str(body) and "tools" in body else answer(body, headers)
    )
    generate(teacher=teacher)
    assert len(tiny.read("out.jsonl")) == 12
    assert "refused_prompt" in {row["reason"] for row in tiny.read("out.rejects.jsonl")}


def test_a_tool_that_dies_loses_its_conversation_and_is_not_journalled(generate):
    Path("garden.py").write_text(TOOLS_FILE.replace('_note("forecast")', "__import__('os')._exit(1)"))
    generate("-n", "6")
    assert "no_result" in {row["reason"] for row in tiny.read("out.rejects.jsonl")}
    Path("garden.py").write_text(TOOLS_FILE)
    generate("-n", "6")
    assert results_of(tiny.read("out.jsonl"), "forecast")


def test_a_file_of_schemas_is_simulated_from_its_output_schemas(generate):
    listed = [
        {"name": tool.name, "description": tool.description, "inputSchema": tool.schema}
        for tool in open_tools("garden.py").tools
    ]
    listed[2]["outputSchema"] = {"type": "object", "properties": {"sky": {"type": "string"}}, "required": ["sky"]}
    Path("tools.json").write_text(json.dumps({"tools": listed}))
    assert "cannot be run" in generate("--run-tools", tools="tools.json", code=2).err
    generate(tools="tools.json")
    assert '{"sky": "fine"}' in results_of(tiny.read("out.jsonl"), "forecast") and not Path("ran").exists()


def test_a_file_of_the_users_is_never_replaced(generate):
    Path("out.jsonl").write_text("mine")
    assert "generate did not write it" in generate(code=2).err
    assert "would replace an input" in generate("--seeds", "out.jsonl", code=2).err
    assert Path("out.jsonl").read_text() == "mine"


def test_a_local_model_is_tried_as_the_teacher(cli, tuned):
    Path("garden.py").write_text(TOOLS_FILE)
    assert (
        "got 0 of 4 easy calls right" in cli("generate", "garden.py", "-o", "out.jsonl", "--teacher", tuned, code=2).err
    )


def test_the_model_card_names_the_teacher_as_text(generate, cli, model):
    generate("--teacher", "big`\n# model", "-n", "4")
    settings = ["data.decontaminate=false", "eval=none", "trainer.max_steps=1", "target=hybrid"]
    cli("train", f"model.name={model}", "data.path=out.jsonl", *settings, "output_dir=run")
    cli("export", "run", "-o", "export")
    card = Path("export/README.md").read_text()
    assert "4 of the traces are synthetic" in card and "`big # model` wrote" in card and "- synthetic-data" in card


def test_a_teacher_option_reaches_every_request(generate):
    teacher = Teacher()
    generate("-n", "2", "--teacher-option", "reasoning_effort=low", "--teacher-option", "seed=null", teacher=teacher)
    assert teacher.bodies and all(body["reasoning_effort"] == "low" and "seed" not in body for body in teacher.bodies)
