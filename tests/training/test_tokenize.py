"""Tokenising a trace once must give exactly the ids of tokenising each step's prompt and target."""

from dataclasses import replace

import pytest
from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests import templates, tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.config import TargetConfig
from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.synth import sets
from tooltune.errors import UsageError
from tooltune.formats.frames import format_for
from tooltune.trace import Turn
from tooltune.training.data import render, tokenize
from tooltune.training.data.datum import join_steps
from tooltune.training.data.pieces import PieceTokenizer
from tooltune.training.data.tokenize import tokenise

TEMPLATES = [None, "qwen2_5", "qwen3", "llama3_2", "gemma3", "gemma4", "gptoss", "glm4moe"]
OSLO = ("weather", {"city": "Oslo"})
SUN = Turn("tool", "sun")
QUOTED = " \n### Assistant\n<|im_end|>\n<|im_start|>assistant\n</think> "
ODD = [
    trace(
        [WEATHER], user("Oslo?"), calls(OSLO, OSLO), SUN, SUN, Turn("assistant", " Sun.\n"), user("So?"), calls(OSLO)
    ),
    trace([WEATHER], user(QUOTED), calls(OSLO, thought=QUOTED), Turn("tool", QUOTED), Turn("assistant", QUOTED)),
    trace([WEATHER], Turn("assistant", "Hello!", weight=0), user("Oslo?"), calls(OSLO), SUN, Turn("assistant", "Sun.")),
    trace([WEATHER], user("Oslo?"), Turn("assistant", "Wait."), calls(OSLO), SUN, user("And?"), Turn("assistant")),
    trace([WEATHER], user("Oslo?"), calls(OSLO), SUN, replace(calls(OSLO), weight=0), SUN, Turn("assistant", "Sun.")),
    trace(
        [], user("Hi"), Turn("assistant", "Hi."), Turn("system", "Be brief."), user("Bye"), Turn("assistant", "Bye.")
    ),
]


def step_by_step(traces, fmt, tokenizer):
    found = []
    for each in traces:
        for turn in each.targets:
            try:
                example = fmt.example(each, turn)
            except TemplateError:
                found.append(([], 0))
                continue
            prompt, target = tokenizer([example.prompt, example.target], add_special_tokens=False).input_ids
            found.append(
                (
                    [*prompt, *target, tokenizer.convert_tokens_to_ids(example.end)],
                    len(prompt),
                )
            )
    return found


def at_once(traces, fmt, tokenizer):
    return [(step.ids.tolist(), step.prompt) for steps in tokenise(traces, fmt, tokenizer) for step in steps.values()]


def long_trace(steps):
    turns = [turn for number in range(steps) for turn in (calls(OSLO), Turn("tool", f"{number} degrees"))]
    return trace([WEATHER], user("Keep looking."), *turns)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLTUNE_CACHE", str(tmp_path))


@pytest.mark.parametrize("target", ["hybrid", "native"])
def test_ids_are_those_of_each_step_alone_under_real_templates(target, monkeypatch):
    monkeypatch.setattr(render, "_SPOT_CHECKS", 0)
    cut = 0
    for name in TEMPLATES:
        tokenizer = templates.tokenizer(name) if name else tiny.tokenizer(None)
        try:
            fmt = format_for(tokenizer, TargetConfig(target))
        except UsageError:
            continue
        assert at_once(ODD, fmt, tokenizer) == step_by_step(ODD, fmt, tokenizer), name
        cut += render.learn_cutting(fmt) is not None
    assert cut >= 2


@pytest.mark.parametrize("options", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}], ids=str)
def test_ids_stay_the_same_where_a_token_reaches_into_its_neighbours(options):
    """As in SentencePiece, a space is put before the first word of the text alone."""
    letters = ["▁", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(
        [AddedToken(text, normalized=False, **options) for text in ("<|im_start|>", "<|im_end|>")]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML)
    fmt = format_for(tokenizer, TargetConfig())
    assert at_once(ODD, fmt, tokenizer) == step_by_step(ODD, fmt, tokenizer)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "target"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "json"), ("ibm-granite/granite-4.0-350m", "native")]
)
def test_ids_stay_the_same_on_real_traces(real_data, name, target):
    tokenizer = AutoTokenizer.from_pretrained(name)
    fmt = format_for(tokenizer, TargetConfig(target))
    traces = read_traces([real_data / "toolbench/rows.json", real_data / "helpdesk/seeds.jsonl"])[0]
    assert render.learn_cutting(fmt) and at_once(traces, fmt, tokenizer) == step_by_step(traces, fmt, tokenizer)


def test_a_template_that_the_data_makes_behave_otherwise_is_rendered_step_by_step():
    tokenizer = tiny.tokenizer("{{ 'Long. ' if messages | length > 40 }}" + tiny.CHATML)
    fmt = format_for(tokenizer, TargetConfig())
    traces = [long_trace(30)]
    assert render.learn_cutting(fmt) and at_once(traces, fmt, tokenizer) == step_by_step(traces, fmt, tokenizer)


def test_the_text_rendered_and_tokenised_grows_as_the_trace_does(monkeypatch):
    tokenizer = tiny.tokenizer()
    fmt = format_for(tokenizer, TargetConfig())
    characters = []
    prompt, encoded = fmt.prompt, PieceTokenizer._encoded
    monkeypatch.setattr(fmt, "prompt", lambda *given: characters.append(text := prompt(*given)) or text)
    monkeypatch.setattr(
        PieceTokenizer, "_encoded", lambda self, texts: characters.extend(texts) or encoded(self, texts)
    )
    sizes = []
    for steps in (40, 400):
        characters.clear()
        (found,) = tokenise([long_trace(steps)], fmt, tokenizer)
        sizes.append(sum(map(len, characters)))
        assert len(join_steps(list(found.values())).datums) == len({id(step.whole) for step in found.values()}) == 1
    assert sizes[1] < 10 * sizes[0]


def test_several_batches_give_the_same_tokens_in_the_same_order(monkeypatch):
    monkeypatch.setattr(tokenize, "_BATCH", 2)
    tokenizer = tiny.tokenizer()
    fmt = format_for(tokenizer, TargetConfig())
    traces = list(sets.traces("traces", 20, 0))
    assert at_once(traces, fmt, tokenizer) == step_by_step(traces, fmt, tokenizer)


def test_tokens_are_cached_by_content_and_a_damaged_file_is_made_again(tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer("qwen3")
    traces = ODD * 6
    json, hybrid = (format_for(tokenizer, TargetConfig(target)) for target in ("json", "hybrid"))
    first = at_once(traces, json, tokenizer)
    (file,) = tmp_path.glob("tokens/*")
    file.write_bytes(file.read_bytes()[:100])
    assert at_once(traces, json, tokenizer) == first != at_once(traces, hybrid, tokenizer)
    monkeypatch.setattr(render, "render", None)
    assert at_once(traces, json, tokenizer) == first
