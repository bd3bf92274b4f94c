"""Tasks with real tools: their errors and values, what may run, and attempts that share a state."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests import shop, standins, tiny
from tests.shop import BUY, Scripted, call, say
from tests.tiny import calls, user
from tests.tools.test_executor import good_model, http_server
from tooltune.data_prep.pipeline import tasks_at
from tooltune.data_prep.tool_lists import executor_for
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.toolbox import ToolAccess
from tooltune.trace import Turn

ORDER, PAY, DONE = call("order", item="tea"), call("pay", order_id=7), say("Done.")
BUY_ONLY = replace(BUY, turns=BUY.turns[:6])
# Only one order may be open, in a file that all attempts share.
SHARED = '''
from pathlib import Path

OPEN = Path(__file__).with_name("open")

def stock(item: str) -> dict:
    """Count."""
    return {"left": 3}

def order(item: str, count: int = 1) -> dict:
    """Order."""
    if OPEN.exists():
        return {"error": "an order is open"}
    OPEN.touch()
    return {"order_id": 7}

def pay(order_id: int) -> dict:
    """Pay."""
    return {"paid": OPEN.exists()}
'''
RESET = "\ndef _reset():\n    OPEN.unlink(missing_ok=True)\n"


def tools_file(folder, order="return {'order_id': 7}", pay="return {'paid': True}"):
    text = f"def order(item: str, count: int = 1):\n    {order}\n\ndef pay(order_id: int):\n    {pay}\n"
    (folder / "tools.py").write_text(text)
    return ToolAccess(executor_for([folder / "tools.py"], 20), run_all=True)


def verdict(task, access, *replies):
    tasks = own_tasks([task], access)
    return next(rollout(Scripted(*replies), tasks.tasks, 1, tasks.max_steps)).verdict


def paid_with(result):
    return replace(BUY, turns=(*BUY.turns[:4], Turn("tool", result), BUY.turns[5]))


@pytest.mark.parametrize(
    "recorded, real, error",
    [
        ('{"ok": true}', "return {'error': 'no such order'}", "tool error"),
        ('{"error": null, "ok": true}', "raise ValueError", "tool error"),
        ('{"paid": true}', "return {'paid': False}", "tool error"),
        ('{"ok": true}', "return {'error': None, 'ok': True}", None),
        ('{"error": "declined"}', "return {'error': 'card declined'}", None),
    ],
)
def test_a_call_that_fails_where_the_reference_did_not_is_a_tool_error(tmp_path, recorded, real, error):
    assert verdict(paid_with(recorded), tools_file(tmp_path, pay=real), ORDER, PAY, say("Well.")).error == error


@pytest.mark.parametrize("recorded, real", [('{"order_id": 7}', "{'order_id': 101}"), ("Order 7.", "'Order 101.'")])
def test_the_real_id_must_be_passed_on_and_not_the_recorded_one(tmp_path, recorded, real):
    task = replace(BUY, turns=(*BUY.turns[:2], Turn("tool", recorded), *BUY.turns[3:5], Turn("assistant", "Paid 7.")))
    access = tools_file(tmp_path, order=f"return {real}")
    assert verdict(task, access, ORDER, PAY, DONE).error == "wrong value"
    assert verdict(task, access, ORDER, call("pay", order_id=101), say("Order 101 is paid.")).strict
    assert verdict(task, access, ORDER, call("pay", order_id=101), say("Order 7 is paid.")).error == "untrue answer"


def test_a_value_that_the_user_gave_is_not_replaced_by_a_new_id_that_was_equal(tmp_path):
    again = calls(("order", {"item": "jam", "count": 7}))
    task = replace(BUY, turns=(user("Tea, then 7 jam."), *BUY.turns[1:3], again))
    access = tools_file(tmp_path, order="return {'order_id': 101}")
    assert verdict(task, access, ORDER, call("order", item="jam", count=7)).strict
    assert verdict(task, access, ORDER, call("order", item="jam", count=101), DONE).error == "wrong number"


@pytest.mark.parametrize("live", [False, True])
def test_after_a_failed_try_in_the_reference_paying_once_passes_and_twice_fails(tmp_path, live):
    timed_out = replace(BUY.turns[3], weight=0), Turn("tool", '{"error": "timed out"}')
    task = replace(BUY, turns=(*BUY.turns[:3], *timed_out, *BUY.turns[3:6]))
    access = tools_file(tmp_path) if live else None
    assert verdict(task, access, ORDER, PAY, DONE).strict
    twice = verdict(task, access, ORDER, PAY, PAY, DONE)
    assert (twice.error, twice.unwanted_writes) == ("extra call", 1)


def test_a_lookup_with_a_wrong_argument_is_a_wrong_value_and_no_write():
    found = verdict(
        replace(shop.asking_for("tea"), read_only=("stock",)), None, call("stock", item="jam"), say("None.")
    )
    assert (found.error, found.unwanted_writes, found.mistake.turn, found.mistake.call) == ("wrong value", 0, 1, 0)


@pytest.mark.parametrize("tools", ["shop_tools.py", "shop_server.py", "listed.json"])
@pytest.mark.parametrize("logged", [False, True])
def test_tools_given_to_a_record_bring_their_read_only_marks(tmp_path, tools, logged):
    shop.write_files(tmp_path)
    listed = [
        {"name": tool.name, "inputSchema": tool.parameters, "annotations": {"readOnlyHint": tool.name == "stock"}}
        for tool in shop.TOOLS
    ]
    tiny.write(tmp_path / "listed.json", [{"tools": listed}])
    messages = BUY_ONLY.to_json()["messages"]
    rows = [{"messages": messages}]
    if logged:
        rows = [
            {"request": {"messages": messages[:place]}, "response": {"choices": [{"message": messages[place]}]}}
            for place in BUY_ONLY.targets
        ]
    [task] = tasks_at(str(tiny.write(tmp_path / "in.jsonl", rows)), str(tmp_path / tools))
    assert task.to_json()["read_only"] == ["stock"]
    found = verdict(task, None, call("stock", item="tea"), ORDER, PAY, DONE)
    assert found.strict and not found.unwanted_writes
    assert not task.with_tools(task.tools[1:]).read_only


@pytest.fixture
def score(cli):
    with standins.chat_endpoint(good_model) as url:

        def run(tools, *more, tasks=(BUY_ONLY,) * 8, code=0):
            tiny.write("tasks.jsonl", tasks)
            settings = [f"eval.endpoint.url={url}", "target=native", "eval.tasks=tasks.jsonl", f"eval.tools={tools}"]
            result = cli("eval", *settings, "output_dir=out", *more, code=code)
            return result if code else tiny.metrics("out")["evals"][-1]["categories"]["tasks"]["strict"]

        yield run


def test_a_tool_that_is_not_read_only_runs_only_with_permission(score, tmp_path):
    shop.write_files(tmp_path)
    assert score("shop_tools.py", tasks=[BUY]) == 1 and not Path("pids").exists()
    assert score("shop_tools.py", "eval.run_tools=true", tasks=[BUY]) == 1 and Path("pids").exists()


def test_a_perfect_model_passes_all_on_a_file_that_attempts_share(score):
    Path("tools.py").write_text(SHARED + RESET)
    assert score("tools.py", "eval.run_tools=true") == 8


def test_a_python_mcp_server_is_reset_too(score, tmp_path):
    shop.write_files(tmp_path)
    Path("shop_tools.py").write_text(SHARED)
    Path("shop_server.py").write_text(shop.SERVER_FILE + RESET.replace("OPEN", "shop_tools.OPEN"))
    assert score("shop_server.py", "eval.run_tools=true", tasks=[BUY_ONLY] * 2) == 2


def test_a_perfect_model_passes_all_on_a_shared_server_and_a_changed_server_is_scored_anew(score, tmp_path):
    shop.write_files(tmp_path)
    Path("shop_tools.py").write_text(SHARED)
    Path("reset.sh").write_text("rm -f open")
    with http_server(tmp_path) as url:
        assert score(url) == 8 and not Path("open").exists()
        settings = ["eval.run_tools=true", "eval.reset=sh reset.sh"]
        assert score(url, *settings) == 8
        Path("reset.sh").write_text("touch open")
        assert score(url, *settings) == 0
        Path("reset.sh").write_text("echo No database. >&2; exit 1")
        assert "No database." in score(url, *settings, code=1).err


def test_a_repeat_gives_new_verdicts_after_the_tools_code_or_a_setting_changes(score, tmp_path):
    shop.write_files(tmp_path)
    run = lambda *more: score("mcp.json", "eval.run_tools=true", *more, tasks=[BUY_ONLY])  # noqa: E731
    Path("shop_tools.py").write_text(SHARED)
    assert run() == 1
    Path("shop_tools.py").write_text(SHARED + "# Another version.\n")
    assert run() == 0
    assert run("eval.reset=rm open") == 1


def test_tools_that_do_not_start_leave_no_score(score):
    Path("tools.py").write_text(SHARED + "\ndef _reset():\n    raise OSError('no database')\n")
    assert "found the tools down" in score("tools.py", "eval.run_tools=true", tasks=[BUY_ONLY], code=1).err
    assert not tiny.metrics("out")["evals"]
