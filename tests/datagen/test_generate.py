"""`tooltune generate`, with a scripted teacher at an endpoint and real tools."""

import json
import re
import time
from pathlib import Path

import pytest

from tests import shop, tiny
from tests.standins import completion, refusal
from tests.teacher import TOOLS_FILE, Teacher
from tests.tiny import calls, user
from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.tool_lists import executor_for, load_tools
from tooltune.datagen.synthesis.plan import Kind
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.trace import Reply, Turn

READ_ONLY = {"find_gardener", "list_plots", "forecast"}


@pytest.fixture
def generate(cli):
    Path("garden.py").write_text(TOOLS_FILE)

    def run(*words, teacher=None, tools="garden.py", code=0):
        with (teacher or Teacher()).serving() as where:
            return cli("generate", tools, "-o", "out.jsonl", "-n", "16", *where, *words, code=code)

    return run


def calls_in(row):
    return [call["function"] for message in row["messages"] for call in message.get("tool_calls", ())]


def said_in(row):
    return " ".join(message["content"] for message in row["messages"] if message["role"] == "user")


def of_kind(rows, kind):
    return [row for row in rows if row["synthetic"]["kind"] == kind]


def ran():
    return set(Path("ran").read_text().split())


def test_a_tool_with_a_side_effect_is_not_run_by_default(generate):
    result = generate()
    assert ran() == READ_ONLY
    assert "will not be run, and their results are simulated: order_seeds, cancel_order" in result.err
    rows = tiny.read("out.jsonl")
    assert {call["name"] for row in rows for call in calls_in(row)} > READ_ONLY
    for row in rows:
        results = [message for message in row["messages"] if message["role"] == "tool"]
        unrun = [result["tool_call_id"] for result in results if result["name"] not in READ_ONLY]
        assert row["synthetic"]["simulated_results"] == unrun and row["synthetic"]["teacher"] == "scripted"


def test_an_mcp_server_runs_only_what_it_marks_read_only(generate, tmp_path):
    shop.write_files(tmp_path)
    source = shop.TOOLS_FILE.replace("orders.append(item)", "Path(__file__).with_name('ordered').touch()")
    (tmp_path / "shop_tools.py").write_text(source)
    teacher = Teacher(
        lambda job, reply: {"value": ["tea", "rice", "oats", "salt"]} if reply == {"value": []} else reply
    )
    generate(tools="mcp.json", teacher=teacher)
    assert "order" in {call["name"] for row in tiny.read("out.jsonl") for call in calls_in(row)}
    assert (tmp_path / "pids").exists() and not (tmp_path / "ordered").exists()


def test_run_tools_runs_them_all_and_a_repeated_command_runs_none_again(generate):
    generate("--run-tools")
    assert ran() == READ_ONLY | {"order_seeds", "cancel_order"}
    assert not any(row["synthetic"]["simulated_results"] for row in tiny.read("out.jsonl"))
    Path("ran").unlink()
    generate("--run-tools")
    assert not Path("ran").exists()


def test_every_kind_tool_choice_and_option_is_covered_by_clean_traces_and_other_tasks(generate, cli):
    result = generate("-n", "90")
    rows = tiny.read("out.jsonl")
    assert len(rows) == 90 and {row["synthetic"]["kind"] for row in rows} == set(Kind) - {Kind.LIKE_A_SEED}
    assert "Not covered" not in result.out and re.search(r"order_seeds +\d+ +3 of 3 +2 of 2 +simulated", result.out)
    assert all(
        message.get("reasoning_content")
        for row in rows
        for message in row["messages"]
        if message["role"] == "assistant"
    )
    assert "Read 90 records and kept 90" in cli("convert", "out.jsonl", "-o", "again.jsonl").out
    assert [row["synthetic"] for row in tiny.read("again.jsonl")] == [row["synthetic"] for row in rows]
    # A coded value is also asked for by its meaning.
    assert any("huge" in said_in(row) and '"xl"' in json.dumps(calls_in(row)) for row in rows)
    # An id that only a result gives is looked up.
    assert ["find_gardener", "list_plots"] in [[call["name"] for call in calls_in(row)] for row in rows]
    # Two changes whose order may matter are never made in one step.
    together = [{call["name"] for call in calls_in(row)} for row in of_kind(rows, Kind.PARALLEL)]
    assert {"order_seeds", "cancel_order"} not in together and any(len(names) == 2 for names in together)

    tasks = tiny.read("out.tasks.jsonl")
    assert len(tasks) == 9 and not set(map(said_in, tasks)) & set(map(said_in, rows))
    assert not [task for task in tasks if calls_in(task) and calls_in(task) in map(calls_in, rows)]
    Path("folder").mkdir()
    for file in list(Path().glob("out.*")):
        file.rename("folder" / file)
    assert "Read 90 records" in cli("convert", "folder", "-o", "again.jsonl").out


def test_with_real_results_each_task_passes_when_its_reference_is_played_on_the_tools(generate):
    generate("--run-tools", "--tasks", "5")
    executor = executor_for(["garden.py"], 30)
    for task in tasks_at("out.tasks.jsonl", None):
        script = [Reply("", turn.calls, turn.content) for turn in task.turns if turn.role == "assistant"]
        tasks = own_tasks([task], ToolAccess(executor, run_all=True))
        assert next(rollout(shop.Scripted(*script), tasks.tasks, 1, tasks.max_steps)).verdict.strict


def test_seeds_give_the_system_prompt_the_results_and_the_habits_of_users(generate):
    tools = load_tools("garden.py")
    system = Turn("system", "You run the allotments.")
    lookup = calls(("find_gardener", {"email": "ada@example.org"})), Turn("tool", '{"gardener_id": "G-17"}')
    plots = calls(("list_plots", {"gardener_id": "G-17"})), Turn("tool", '{"plots": ["P17"]}')
    order = calls(("order_seeds", {"plant": "chard"})), Turn("tool", '{"order_id": 88001, "note": "chard ordered"}')
    done = Turn("assistant", "Done.")
    seeds = [
        tiny.trace(tools, system, user("Which plots has ada@example.org?"), *lookup, *plots, done),
        tiny.trace(tools, system, user("Get me chard."), *order, done),
    ]
    teacher = Teacher()
    generate("--seeds", tiny.write("seeds.jsonl", seeds), "-n", "30", teacher=teacher)
    rows = tiny.read("out.jsonl")
    assert {row["messages"][0]["content"] for row in rows} == {system.content}
    orders = [
        json.loads(each["content"]) for row in rows for each in row["messages"] if each.get("name") == "order_seeds"
    ]
    assert len({order["order_id"] for order in orders}) > 2 and all(order["order_id"] > 9999 for order in orders)
    assert len({order["note"] for order in orders}) > 1
    assert any(message["content"] == "Get me chard." for body in teacher.bodies for message in body["messages"])


@pytest.mark.parametrize(
    ("job", "spoil", "reason"),
    [
        ("request", lambda text: re.sub(r"\d|@|day", "", text), "ungrounded_argument"),
        ("request", lambda text: f"{text} before 1999", "invented_value"),
        ("request", lambda text: f"{text} and cancel", "wrong_request"),
        ("request", lambda text: f"{text} has been done".replace("?", ""), "wrong_request"),
        ("request", lambda text: f"I'll {text}", "not_a_message"),
        ("off_topic", lambda text: "The price is high.", "wrong_request"),
        ("answer", lambda text: f"{text} It costs 4242.", "untrue_answer"),
        ("answer", lambda text: "All done.", "untrue_answer"),
        ("failure", lambda text: "That is done.", "untrue_answer"),
        ("question", lambda text: "", "not_a_message"),
    ],
)
def test_words_that_do_not_fit_the_plan_are_rejected_with_the_reason(generate, job, spoil, reason):
    def answer(asked, text):  # A failure is rare, and may not come among the first requests.
        return spoil(text) if asked == job and (job == "failure" or len(teacher.bodies) < 100) else text

    teacher = Teacher(answer)
    result = generate(teacher=teacher)
    count = [row["reason"] for row in tiny.read("out.rejects.jsonl") if row["detail"]].count(reason)
    counted = re.search(rf"{reason} .*?(-\d+) +(-?\d+)", result.out, re.DOTALL)
    assert count and count == -int(counted[1]) - int(counted[2])
    assert not re.search("1999|4242|That is done", Path("out.jsonl").read_text())


def test_only_a_teacher_that_passes_known_cases_judges(generate):
    assert "will not judge" in generate().err
    Path("out.journal").write_text("")
    teacher = Teacher(judges=True)
    answer = teacher.reply
    teacher.reply = lambda job, brief, *rest: (
        {"value": False} if "Call: forecast" in brief else answer(job, brief, *rest)
    )
    result = generate("-n", "40", teacher=teacher)
    assert "will not judge" not in result.err and "Not covered: forecast" in result.out
    assert "judged_wrong" in {row["reason"] for row in tiny.read("out.rejects.jsonl")}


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
    assert "--max-tokens 14000 is spent" in generate("--max-tokens", "14000", "-n", "40", teacher=teacher, code=1).err
    assert 110 * len(teacher.bodies) <= 14000
    generate("-n", "40", teacher=teacher)
    assert len(tiny.read("out.jsonl")) == 40


def test_a_teacher_that_yields_almost_nothing_stops_the_run_with_the_reason(generate):
    teacher = Teacher(lambda job, reply: "" if isinstance(reply, str) else reply)
    result = generate("-n", "5000", teacher=teacher, code=1)
    assert "Stopped at 0 of 5000" in result.err and "not_a_message" in result.err
    assert len(teacher.bodies) < 1000


def test_structured_output_is_asked_for_until_the_endpoint_refuses_it(generate):
    teacher = Teacher(lambda job, reply: reply if isinstance(reply, str) else f"```json\n{json.dumps(reply)}\n```")
    answer = teacher.answer
    schemas = []

    def without_schemas(body, headers):
        if "response_format" in body:
            schemas.append(body["response_format"]["json_schema"]["schema"])
            return refusal("response_format is not supported by this model")
        return answer(body, headers)

    teacher.answer = without_schemas
    assert "refuses response_format" in generate(teacher=teacher).err
    assert [schema["required"] for schema in schemas] == [["value"]] and len(tiny.read("out.jsonl")) == 16


def test_requests_keep_to_the_rate(generate):
    teacher = Teacher()
    begun = time.monotonic()
    generate("--requests-per-minute", "1200", "-n", "1", teacher=teacher)
    assert time.monotonic() - begun >= (len(teacher.bodies) - 1) / 20


def test_a_failing_endpoint_ends_the_run_and_its_error_is_not_taken_for_words(generate):
    teacher = Teacher()
    teacher.answer = lambda body, headers: refusal("no credit left")
    assert "no credit left" in generate(teacher=teacher, code=1).err
    teacher.answer = lambda body, headers: completion("Let me think", "length")
    Path("garden.py").write_text(TOOLS_FILE.replace('day: Literal["friday", "saturday", "sunday"]', "day: str"))
    assert "--thinking-tokens" in generate(teacher=teacher, code=1).err


def test_a_file_of_schemas_is_simulated_from_its_output_schemas(generate):
    listed = [
        {"name": tool.name, "description": tool.description, "inputSchema": tool.schema}
        for tool in load_tools("garden.py")
    ]
    listed[2]["outputSchema"] = {
        "type": "object",
        "properties": {"degrees": {"type": "integer"}},
        "required": ["degrees"],
    }
    Path("tools.json").write_text(json.dumps({"tools": listed}))
    assert "cannot be run" in generate("--run-tools", tools="tools.json", code=2).err
    teacher = Teacher()
    answer = teacher.reply
    teacher.reply = lambda job, brief, *rest: (
        {"value": {"degrees": 21}} if "Schema:" in brief else answer(job, brief, *rest)
    )
    generate(tools="tools.json", teacher=teacher)
    results = {
        each["content"] for row in tiny.read("out.jsonl") for each in row["messages"] if each.get("name") == "forecast"
    }
    assert '{"degrees": 21}' in results and not Path("ran").exists()


def test_a_file_of_the_users_is_never_replaced(generate):
    Path("out.jsonl").write_text("mine")
    assert "generate did not write it" in generate(code=2).err
    assert "would replace an input" in generate("--seeds", "out.jsonl", code=2).err
    assert Path("out.jsonl").read_text() == "mine"


def test_a_local_model_can_be_the_teacher(cli, model):
    Path("garden.py").write_text(
        "def water(bed: __import__('typing').Literal['north', 'south']) -> str:\n    'Water a bed.'"
    )
    result = cli(
        "generate", "garden.py", "-o", "out.jsonl", "-n", "2", "--teacher", model, "--max-tokens", "9000", code=1
    )
    answers = tiny.read("out.journal")
    assert json.loads(answers[0]["text"])["value"] in (True, False) or answers[0]["cut_off"]
    assert (
        "--max-tokens" in result.err and 0 < sum(each["prompt_tokens"] + each["new_tokens"] for each in answers) <= 9000
    )


def test_the_model_card_names_the_teacher_as_text(generate, cli, model):
    generate("--teacher", "big`\n# model", "-n", "4")
    settings = ["data.decontaminate=false", "eval=none", "trainer.max_steps=1", "target=hybrid"]
    cli("train", f"model.name={model}", "data.path=out.jsonl", *settings, "output_dir=run")
    cli("export", "run", "-o", "export")
    card = Path("export/README.md").read_text()
    assert "4 of the traces are synthetic" in card and "`big # model` wrote" in card and "- synthetic-data" in card


def test_the_example_server_and_its_seeds_give_traces_for_each_tool_in_the_ways_of_users(generate):
    examples = Path(__file__).parents[2] / "examples"
    generate("--seeds", str(examples / "bikes-seeds.jsonl"), "-n", "90", tools=str(examples / "bikes.py"))
    rows = tiny.read("out.jsonl")
    called = {call["name"] for row in rows for call in calls_in(row)}
    assert called == {"count_bikes", "find_rider", "get_rental", "rent_bike", "end_rental", "report_damage"}
    assert any(re.search(r"#7\d\d", said_in(row)) for row in rows)
    vague = [row for row in rows if re.search("update on|Check on|happening with|stands|latest", said_in(row))]
    assert vague and all("get_rental" in json.dumps(calls_in(row)) for row in vague if calls_in(row))
    # Users are asked for what they can know, and the seeds show that they do not know their ids.
    assert "What is the email?" in json.dumps(rows) and "What is the rider id?" not in json.dumps(rows)

    # A seed's words come again with other values, and the calls follow those. No held-out task has them.
    retold = [row for row in of_kind(rows, Kind.LIKE_A_SEED) if " wants a bike at the " in said_in(row)]
    assert set(map(said_in, retold)) - {"rider5@example.org wants a bike at the market"}
    for row in retold:
        email, station = said_in(row).split(" wants a bike at the ")
        lookup, rental = (call["arguments"] for call in calls_in(row))
        found = next(json.loads(message["content"]) for message in row["messages"] if message["role"] == "tool")
        assert lookup == {"email": email} and rental == found | {"station": station}
    assert not of_kind(tiny.read("out.tasks.jsonl"), Kind.LIKE_A_SEED)


def test_a_teacher_option_reaches_every_request(generate):
    teacher = Teacher()
    generate("-n", "2", "--teacher-option", "reasoning_effort=low", "--teacher-option", "top_p=null", teacher=teacher)
    assert teacher.bodies and all(body["reasoning_effort"] == "low" and "top_p" not in body for body in teacher.bodies)
