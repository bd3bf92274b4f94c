"""BFCL's multi-turn items: our verdicts beside those of its own code, and rollouts on its back ends."""

import decimal
import json
import zipfile
from collections import Counter
from dataclasses import replace
from random import Random

import mpmath
import pytest

from tests import official, tiny
from tests.shop import Scripted, call, say
from tooltune.envs import bfcl
from tooltune.envs.bfcl import download
from tooltune.envs.bfcl.multi_turn import CATEGORIES, judge_turns
from tooltune.envs.rollout import rollout
from tooltune.envs.task_sets import multi_turn_tasks
from tooltune.trace import Call, Reply


@pytest.fixture(scope="module")
def items():
    return {item.id: item for item in bfcl.load(None).multi_turn_sample("multi_turn", "all", None)[0]}


def right_turns(item):
    """One call in each step."""
    return [[[each] for each in turn.calls] for turn in item.reference_turns() if turn.role == "assistant"]


def other_value(value):
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else f"{value}x"


def altered(item, rng):
    """The right answer, and what models make of it."""
    right = right_turns(item)
    place = rng.choice([number for number, steps in enumerate(right) if steps])
    steps = right[place]
    step = rng.randrange(len(steps))
    (chosen,) = steps[step]
    everything = [each for turn in right for each in turn]

    def with_turn(new_steps):
        return [*right[:place], new_steps, *right[place + 1 :]]

    def with_step(*new):
        return with_turn([*steps[:step], *new, *steps[step + 1 :]])

    key = rng.choice([*chosen.arguments, "unknown"])
    yield right
    yield [[[each for (each,) in turn], []] for turn in right]
    yield with_step()
    yield with_step([chosen], [chosen])
    yield with_step([replace(chosen, arguments=chosen.arguments | {key: other_value(chosen.arguments.get(key))})])
    yield with_step([replace(chosen, name="no_such_tool")], None, [chosen])
    yield with_turn(steps[::-1])
    yield with_turn([*steps, rng.choice(everything)])
    yield [turn or [rng.choice(everything)] for turn in right] if not all(right) else right[:-1]
    yield [right[0] + right[1], right[1][-1:], *right[2:]] if len(right) > 1 else [[]]


class Handler:
    def decode_execute(self, calls, **_):
        """None raises, as output that does not parse does."""
        return [f"{each.name}({','.join(f'{k}={v!r}' for k, v in each.arguments.items())})" for each in calls]


def official_rows(*parts):
    text = zipfile.Path(download.wheel(), "/".join(["bfcl_eval/data", *parts])).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def test_no_verdict_differs_from_the_official_checker_on_all_800_items(items, tmp_path):
    verdicts = Counter()
    with official.eval_runner(tmp_path) as runner, decimal.localcontext(), mpmath.workdps(15):
        for category in CATEGORIES:
            file = f"BFCL_v4_{category}.json"
            for row, answer in zip(official_rows(file), official_rows("possible_answer", file), strict=True):
                item = items[row["id"]]
                for number, turns in enumerate(altered(item, Random(item.id))):
                    # The official code keeps its back ends by the model's name, so each answer gets another.
                    theirs = runner._evaluate_single_multi_turn_entry(
                        Handler(), item.id, turns, answer["ground_truth"], row, f"model{number}", category
                    )
                    ours = judge_turns(item, turns)
                    assert ours.valid == theirs["valid"], (item.id, number, ours, theirs.get("error"))
                    assert ours.strict or number > 1, item.id
                    verdicts[ours.valid, ours.error] += 1
    assert verdicts.total() == 8000
    kinds = [(True, "needless call"), (False, "no call"), (False, "wrong state"), (False, "missing result")]
    assert all(verdicts[kind] > 100 for kind in kinds), verdicts


def play(item, *replies):
    tasks = multi_turn_tasks("BFCL", "all", [item], sampled=False)
    policy = Scripted(*replies)
    (episode,) = rollout(policy, tasks.tasks, 1, tasks.max_steps)
    return episode, policy.requests


def right_replies(item):
    return [reply for turn in right_turns(item) for reply in [*(Reply("", tuple(step)) for step in turn), say("Done.")]]


def test_a_withheld_tool_is_offered_from_its_turn_on(items):
    item = items["multi_turn_miss_func_0"]
    episode, requests = play(item, *right_replies(item))
    assert episode.verdict.strict
    first = next(request for request in requests if "sort" in [tool.name for tool in request.tools])
    assert first.turns[-1].content.startswith("I have updated some more functions") and first is not requests[0]


def test_an_item_ends_at_its_first_wrong_turn_its_21st_step_or_the_end_of_the_context(items):
    item = items["multi_turn_base_0"]
    ends = {
        "no call": [say("No.")],
        "loop": [call("pwd")],
        "too long": [call("pwd"), Reply("no room", None, status="failed", too_long=True)],
    }
    episodes = {error: play(item, *replies)[0] for error, replies in ends.items()}
    found = [(each.verdict.error, each.verdict.valid, len(each.replies)) for each in episodes.values()]
    assert found == [("no call", False, 1), ("loop", False, 21), ("too long", False, 2)]


def test_a_call_reaches_only_the_back_ends_and_leaves_the_process_as_it_was(items):
    backends = next(item for item in items.values() if "MathAPI" in item.classes).backends()
    before = (decimal.getcontext().prec, mpmath.mp.dps)
    assert backends.run(Call("square_root", {"number": 2, "precision": 3})) == "{'result': Decimal('1.41')}"
    backends.run(Call("logarithm", {"value": 2, "base": 3, "precision": 40}))
    assert (decimal.getcontext().prec, mpmath.mp.dps) == before
    for name, arguments in [("print", {}), ("_load_scenario", {}), ("power", {"base": 9, "exponent": 10**12})]:
        assert backends.run(Call(name, arguments)).startswith("Error during execution")


def test_score_takes_multi_turn_outputs_beside_single_turn_ones(cli, items, tmp_path):
    right = right_turns(items["multi_turn_base_5"])
    turns = [[[each.to_json() for each in step] for step in turn] for turn in right]
    rows = [{"id": "multi_turn_base_5", "turns": turns}, {"id": "multi_turn_base_10", "turns": turns[:1]}]
    tiny.write(tmp_path / "p.jsonl", [*rows, {"id": "irrelevance_0", "calls": []}])
    assert "multi_turn_base" in cli("score", "p.jsonl", "-o", "v.jsonl").out
    assert [row["error"] for row in tiny.read(tmp_path / "v.jsonl")] == [None, "wrong number of turns", None]
    tiny.write(tmp_path / "p.jsonl", [{"id": "multi_turn_base_5", "turns": turns[0]}])
    assert 'needs "turns"' in cli("score", "p.jsonl", code=2).err


def test_items_past_the_context_of_a_real_model_fail_and_are_counted(cli, tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=256)
    result = cli("eval", f"model.name={model}", "eval.categories=multi_turn", "eval.limit=1", "output_dir=out")
    (record,) = tiny.metrics(tmp_path / "out")["evals"]
    assert {name: each["errors"] for name, each in record["categories"].items()} == {
        name: {"too long": 1} for name in CATEGORIES
    }
    assert "4 items outgrew the model's context" in result.err and "multi-turn mean" in result.out
