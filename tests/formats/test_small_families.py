"""SmolLM3, LFM2.5 and FunctionGemma in their own forms, and the switch for thinking."""

import json
import logging
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import templates, tiny
from tests.exporting import families
from tests.formats.test_families import ARGUMENTS, SHIP, with_types
from tests.tiny import WEATHER, calls, trace, user
from tooltune.config import TargetConfig
from tooltune.errors import UsageError
from tooltune.formats.frames import format_for, frame_for
from tooltune.inference.local import LocalPolicy
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Request, Sampling
from tooltune.trace import Turn, to_messages

# Like SmolLM3's, it asks for Hermes calls and writes only each message's text.
TEXT_ONLY_HERMES = families.TEXT_ONLY_LFM.replace("List of tools:", 'Write <tool_call>{"name", "arguments"} for')


def tokenizer(template, tokens=()):
    made = templates.tokenizer_with(template)
    made.add_tokens(list(tokens))
    return made


@pytest.mark.parametrize(
    ("make", "family", "call_end"),
    [
        pytest.param(
            lambda: AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"),
            "Hermes",
            "<|im_end|>",
            marks=pytest.mark.real_model,
        ),
        (lambda: tokenizer(families.TEXT_ONLY_LFM, families.LFM_TOKENS), "LFM2", "<|im_end|>"),
        (lambda: tokenizer(templates.source("lfm2"), families.LFM_TOKENS), "LFM2", "<|im_end|>"),
        (
            lambda: tokenizer(families.FUNCTION_GEMMA, families.FUNCTION_GEMMA_TOKENS),
            "FunctionGemma",
            "<start_function_response>",
        ),
    ],
)
def test_auto_picks_the_models_own_form_and_its_saved_template_writes_the_calls(make, family, call_end):
    made = make()
    fmt = format_for(made, TargetConfig("auto"))
    assert fmt.family.name == family
    calling = calls((SHIP.name, ARGUMENTS), ("weather", {"city": "L'Aquila"}))
    sample = trace(
        [SHIP, WEATHER], user("Go"), calling, Turn("tool", "a"), Turn("tool", "b"), Turn("assistant", "Sent.")
    )
    first, second = fmt.examples(sample)
    assert with_types(fmt.parse(first.target, sample.tools).calls) == with_types(calling.calls)
    assert first.end == call_end and second.prompt.startswith(first.prompt + first.target + first.end)
    assert fmt.parse(second.target).content == "Sent."
    options = {"chat_template": fmt.portable_template, "add_generation_prompt": True, "tokenize": False}
    tools = [tool.as_written() for tool in sample.tools]
    assert made.apply_chat_template(to_messages(sample.turns[:-1]), tools, **options) == second.prompt


def test_auto_says_why_it_falls_to_json(caplog, warned):
    caplog.set_level(logging.INFO, "tooltune")
    assert format_for(tiny.tokenizer(), TargetConfig("auto")).name == "json"
    assert warned("target=auto chose json. This model's chat template ignores tools")


def test_thinking_stays_off_from_training_to_the_export_whatever_a_request_says(cli, quick, lessons, monkeypatch):
    monkeypatch.setattr("tooltune.exporting.samples.Samples.steps", lambda *_: [])
    base = tiny.save_model(Path("base").absolute(), "qwen3")
    settings = ["target=auto", "model.thinking=false", "eval=none", "trainer.max_steps=1", "output_dir=run"]
    cli("train", *quick, f"model.name={base}", *settings)
    cli("export", "run", "-o", "out")
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": True}
    prompt = AutoTokenizer.from_pretrained("out").apply_chat_template(to_messages([user("Go")]), **options)
    assert prompt.endswith("<think>\n\n</think>\n\n")
    assert "trained with model.thinking=false" in cli("eval", "run", "model.thinking=true", code=2).err


@pytest.mark.parametrize(
    ("template", "target", "thinking", "message"),
    [
        ("qwen3_thinking_2507", "native", False, "no switch that turns thinking off"),
        ("qwen2_5", "native", True, "no switch that turns thinking on"),
        ("qwen3", "hermes", True, "never thinks"),
    ],
)
def test_a_switch_that_cannot_be_held_is_refused(template, target, thinking, message):
    with pytest.raises(UsageError, match=message):
        frame_for(templates.tokenizer(template), TargetConfig(target), thinking=thinking)


def test_a_model_that_is_cut_off_in_thought_still_gives_its_answer():
    made = tiny.tokenizer("qwen3_thinking_2507")
    fmt = format_for(made, TargetConfig("native"))
    policy = LocalPolicy(LoadedModel(tiny.random_model(vocabulary=len(made)).eval(), made, fmt))
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    # It thinks for ever, and makes the right call if it is asked to go on.
    scripts = iter([made.encode("hm " * 200), made.encode("hm " * 200), made.encode(call)])
    policy._chooser = lambda _: (lambda script: lambda *_: next(script))(iter(next(scripts)))

    def reply(**sampling):
        return dict(policy.replies([Request((WEATHER,), (user("Oslo?"),), sampling=Sampling(60, **sampling))]))[0]

    assert reply().status == "cut_off"
    closed = reply(closes_thought=True)
    assert (closed.status, closed.calls) == ("ok", calls(("weather", {"city": "Oslo"})).calls)
    assert closed.thought.startswith("hm hm")


def test_a_run_for_which_auto_once_chose_json_resumes_in_json(cli, quick):
    base = tiny.save_model(Path("base").absolute(), TEXT_ONLY_HERMES)
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("tooltune.formats.frames.with_calls_written", lambda template, *_: template)
        cli("train", *quick, f"model.name={base}", "target=auto", "eval=none", "trainer.max_steps=1", "output_dir=run")
    assert format_for(AutoTokenizer.from_pretrained(base), TargetConfig("auto")).name == "native"
    cli("train", "resume=run")
    assert json.loads(Path("run/adapter/tooltune.json").read_text())["target"]["name"] == "json"


def test_granite_h_gets_no_lora_where_its_fused_kernel_would_skip_it(cli, quick):
    base = tiny.save_model(Path("base"), kind="granitemoehybrid", **tiny.FAMILIES["granitemoehybrid"])
    cli("train", *quick, f"model.name={base}", "eval=none", "trainer.max_steps=1", "output_dir=run")
    names = " ".join(tiny.weights("run"))
    assert "mamba.in_proj" in names and "o_proj" in names and "mamba.out_proj" not in names
