"""The limit on a step's length follows the data, up to the model's context."""

import json
from pathlib import Path

import pytest

from tests import tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.trace import Turn

OSLO = calls(("weather", {"city": "Oslo"}))


def test_steps_as_long_as_the_model_can_read_are_trained_on(cli, quick):
    base = tiny.save_model(Path("base"), max_position_embeddings=8192)
    tiny.write("in.jsonl", [trace([WEATHER], user("~" * 4500), OSLO)])
    cli(
        "train",
        *quick,
        f"model.name={base}",
        "data.path=in.jsonl",
        "trainer.max_steps=1",
        "eval=none",
        "output_dir=run",
    )
    assert json.loads(Path("run/data_report.json").read_text())["kept"] == 1


@pytest.mark.parametrize(
    ("long_turns", "lost"),
    [
        ([user("~" * 600), OSLO], "3 of 12 steps would"),
        ([user("Oslo?"), OSLO, Turn("tool", "~" * 600), Turn("assistant", "Mild.")], "3 of 3 steps after a tool's"),
    ],
)
def test_a_large_loss_past_the_context_is_an_error_unless_the_user_set_the_limit(cli, quick, long_turns, lost):
    base = tiny.save_model(Path("base"), max_position_embeddings=512)
    long = [trace([WEATHER], user(f"{number}{long_turns[0].content}"), *long_turns[1:]) for number in range(3)]
    tiny.write("in.jsonl", [*long, *(trace([WEATHER], user(f"Oslo, day {number}?"), OSLO) for number in range(9))])
    settings = ["train", *quick, f"model.name={base}", "data.path=in.jsonl", "trainer.max_steps=1", "eval=none"]
    assert lost in cli(*settings, code=2).err and not Path("runs").exists()
    assert "too_long" in cli(*settings, "trainer.max_length=512").err


def small_talk(count):
    return [trace([], user(f"Hello {number}"), Turn("assistant", "Hello.")) for number in range(count)]


def test_logs_without_their_tools_are_refused_and_train_with_them(cli, quick):
    tiny.write("in.jsonl", [*small_talk(2), *(trace([], user(f"Oslo, day {day}?"), OSLO) for day in range(6))])
    settings = ["train", *quick, "data.path=in.jsonl", "trainer.max_steps=1", "eval=none"]
    error = cli(*settings, code=2).err
    assert "6 of 8 records make calls, but list no tools" in error and "data.tools=FILE" in error
    assert not Path("runs").exists()
    Path("tools.json").write_text(json.dumps([{"name": WEATHER.name, "parameters": WEATHER.parameters}]))
    cli(*settings, "data.tools=tools.json", "output_dir=run")
    assert json.loads(Path("run/data_report.json").read_text())["kept"] == 8


def test_data_that_loses_every_call_is_refused_but_data_with_no_call_is_not(cli, quick):
    settings = ["train", *quick, "data.path=in.jsonl", "trainer.max_steps=1", "eval=none"]
    tiny.write("in.jsonl", [*small_talk(2), trace([WEATHER], user("Oslo?"), calls(("forecast", {})))])
    assert "Every call was dropped. The reasons are unknown_tool (1)" in cli(*settings, code=2).err
    tiny.write("in.jsonl", small_talk(2))
    assert "No call survived" in cli(*settings).err
