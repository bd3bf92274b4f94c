"""Rows that join a running batch, and the thread that owns the model."""

import queue
from random import Random

import pytest

from tests import templates, tiny
from tooltune.config import ModelConfig, TargetConfig
from tooltune.errors import RunError, UsageError
from tooltune.formats.frames import format_for
from tooltune.formats.grammar import Constraint
from tooltune.inference import adapters, models, worker
from tooltune.inference.batch import Row
from tooltune.inference.decoding import RunningRows, decode
from tooltune.inference.request import Request, Sampling
from tooltune.inference.worker import Done, Ticket, Worker

HELLO = (tiny.user("Hello"),)
MODELS = {"llama": {}, "mistral": {"sliding_window": 6}, "lfm2": tiny.FAMILIES["lfm2"]}


@pytest.mark.parametrize("kind", MODELS)
def test_rows_that_come_and_go_write_what_each_writes_alone(kind):
    model, rng = tiny.random_model(kind, **MODELS[kind]).eval(), Random(0)
    rows = [Row([1, 2, *rng.choices(range(64), k=rng.choice([1, 9, 60]))], rng.choice([1, 5, 30])) for _ in range(14)]
    running = RunningRows(model, stops=[], most_rows=4)
    waiting = list(rows)
    while not all(row.status for row in rows):
        while waiting and rng.random() < 0.3:
            running.add(waiting.pop())
        assert len(list(running.step())) <= 4
    for row in rows:
        *_, alone = decode(model, [Row(row.prompt, row.limit)], stops=[], batch_size=1)
        assert row.new == alone.new


@pytest.mark.parametrize(("kind", "passes"), [("llama", 1), ("mistral", 2)])
def test_a_short_row_does_not_wait_for_a_long_one(kind, passes):
    model = tiny.random_model(kind, **MODELS[kind]).eval()
    long, short = Row([1, 2, 3], limit=1000), Row([4, 5], limit=3)
    running = RunningRows(model, stops=[], most_rows=4)
    running.add(long)
    list(running.step())
    running.add(short)
    list(running.step())
    seen = []
    with model.register_forward_pre_hook(lambda *_: seen.append(None)):
        list(running.step())
    list(running.step())
    assert short.status and len(long.new) == 4 and len(seen) == passes


def test_a_failure_to_set_up_reaches_the_caller_and_the_next_request_is_served(tuned, monkeypatch):
    def broken(_model):
        raise MemoryError("no room")

    thread = Worker(models.load(adapters.find(str(tuned), ModelConfig(), TargetConfig())))
    request = Request((), HELLO, sampling=Sampling(2))
    with monkeypatch.context() as patch:
        patch.setattr(worker, "for_inference", broken)
        events = queue.SimpleQueue()
        thread.submit(Ticket(request, events.put))
        error = events.get(timeout=60)
    assert isinstance(error, RunError) and "no room" in str(error)
    assert isinstance(thread.ask(request), Done)


def test_a_family_with_no_grammar_replies_unguided_and_refuses_to_be_forced():
    tokenizer = templates.tokenizer("qwen3_coder")
    fmt = format_for(tokenizer, TargetConfig("native"))
    thread = Worker(models.LoadedModel(tiny.random_model(vocabulary=len(tokenizer)), tokenizer, fmt))
    assert thread.ask(Request((tiny.WEATHER,), HELLO, Constraint(), sampling=Sampling(2))).new_tokens
    with pytest.raises(UsageError, match="no grammar"):
        thread.ask(Request((tiny.WEATHER,), HELLO, Constraint(must_call=True)))
