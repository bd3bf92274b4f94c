"""Every chat template that TRL ships either round-trips typed calls, or is refused with a message."""

from functools import cache

import pytest
from jinja2 import TemplateError

from tests import templates, tiny
from tests.tiny import WEATHER, calls, tool, trace, user
from tooltune.config import TargetConfig
from tooltune.errors import UsageError
from tooltune.exporting.ollama.modelfile import modelfile
from tooltune.formats.frames import format_for
from tooltune.formats.grammar import Constraint
from tooltune.trace import Call, Turn, to_messages

# By the start of the template's name. The first that fits applies, and None is a refusal.
FAMILIES = {
    "deepseekv4": "DeepSeek V4",
    "diffusion_gemma": "Gemma 4",
    "gemma4": "Gemma 4",
    "glm": "GLM",
    "gptoss": "gpt-oss",
    "laguna": "GLM",
    "lfm2_2_5": "LFM2",
    "lfm2_v2": "LFM2",
    "llama3_1_v2": None,
    "llama3_": "Llama 3",
    "mistral_large": "Mistral",
    "mistral_medium": "Mistral",
    "nemotron": "Qwen XML",
    "olmo3_instruct": "OLMo 3",
    "qwen2_5_vl": None,
    "qwen2_5": "Hermes",
    "qwen3_5": "Qwen XML",
    "qwen3_6": "Qwen XML",
    "qwen3_8": "Qwen XML",
    "qwen3_coder": "Qwen XML",
    "qwen3": "Hermes",
}
NATIVE = {
    name: next((family for start, family in FAMILIES.items() if name.startswith(start)), None)
    for name in templates.NAMES
}
KNOWN = [name for name, family in NATIVE.items() if family]
ONE_OF_EACH = list({family: name for name, family in NATIVE.items() if family}.values())
TAKE_ONLY_IMAGE_LISTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}

SHIP = tool(
    "ship.parcel-now",
    zip="string",
    count="integer",
    weight="number",
    fragile="boolean",
    tags={"type": "array", "items": {"type": "string"}},
    box={"type": "object", "properties": {"depth": {"type": "integer"}}},
    note="string",
    floor={"anyOf": [{"type": "integer"}, {"type": "null"}]},
)
ARGUMENTS = {
    "zip": "75001",
    "count": 7,
    "weight": 2.5,
    "fragile": False,
    "tags": ["a", "b, c)"],
    "box": {"depth": 1},
    "note": "Łódź 港\n  second line",
    "floor": 3,
}


@cache
def native(name):
    return format_for(templates.tokenizer(name), TargetConfig("native"))


def with_types(calls):
    return [(call.name, {key: (type(value), value) for key, value in call.arguments.items()}) for call in calls]


def test_most_of_todays_templates_have_a_native_format():
    assert len(KNOWN) >= 55


@pytest.mark.parametrize("name", KNOWN)
def test_typed_calls_and_answers_read_back(name):
    fmt = native(name)
    assert fmt.family.name == NATIVE[name]
    assert fmt.chat_template == templates.source(name)
    made = [(SHIP.name, ARGUMENTS), *([("weather", {"city": "true"})] if fmt.parallel else [])]
    for thought in ("", "Let me see."):
        results = [Turn("tool", "ok") for _ in made]
        turns = [Turn("system", "Be brief."), user("Go"), calls(*made, thought=thought), *results]
        calling, answering = fmt.examples(trace([SHIP, WEATHER], *turns, Turn("assistant", "Sent.", thought=thought)))
        reply = fmt.parse(calling.target, [SHIP, WEATHER])
        assert with_types(reply.calls) == with_types(turns[2].calls)
        assert reply.content == "" and reply.thought in ("", thought)
        answer = fmt.parse(answering.target)
        assert (answer.calls, answer.content) == ((), "Sent.")
        for example, words in ((calling, ""), (answering, "Sent.")):
            assert all(words.startswith(fmt.words_so_far(example.target[:end])) for end in range(len(example.target)))
            assert example.end in fmt.ends and example.end not in example.target
        assert fmt.words_so_far(answering.target) == "Sent."


@pytest.mark.parametrize("name", [name for name, family in NATIVE.items() if not family])
def test_any_other_template_is_refused_with_advice(name):
    with pytest.raises(UsageError, match="target=hermes"):
        native(name)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gptoss", ("<|call|>", "<|return|>")),
        ("gemma4", ("<|tool_response>", "<turn|>")),
        ("glm4_7", ("<|observation|>", "<|user|>")),
        ("qwen3_coder", ("<|im_end|>", "<|im_end|>")),
    ],
)
def test_calls_and_answers_end_with_the_models_own_tokens(name, ends):
    assert tuple(example.end for example in native(name).examples(tiny.LESSONS[0])) == ends


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_is_cut_off_is_no_call(name):
    fmt = native(name)
    target = fmt.target([WEATHER], [user("Go"), calls(("weather", {"city": "Oslo"}))])
    for end in range(target.index("Oslo"), target.index("Oslo") + 5):
        assert fmt.parse(target[:end], [WEATHER]).calls is None, target[:end]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("gptoss", calls(("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}))),
        ("lfm2_2_5", calls(("weather", {"city": "L'Aquila"}))),
        ("qwen3_coder", calls(("weather", {"city": "a</parameter>b"}))),
        ("glm4_7", calls(("weather", {"city": "<|user|>"}))),
    ],
)
def test_a_step_that_the_template_would_garble_is_refused(name, step):
    with pytest.raises(TemplateError):
        native(name).example(trace([WEATHER], user("Go"), step), 1)


def test_a_thought_that_the_prompt_opened_is_no_answer_until_it_is_closed():
    fmt = native("qwen3_5_think")
    assert fmt.parse("The user wants").calls is None and fmt.words_so_far("The user wants") == ""
    assert fmt.parse("The user wants it.\n</think>\n\nHere.").content == "Here."


def test_gpt_oss_may_name_the_tool_after_the_channel():
    text = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
    reply = native("gptoss").parse(f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{text}")
    assert (reply.calls, reply.content, reply.thought) == ((Call("weather", {"city": "Oslo"}),), "", "Hm.")


def test_mistrals_earlier_form_with_nine_character_ids_is_known():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]'
        "{% else %}{{ m.content }}{% endif %}{{ eos_token if m.role == 'assistant' else '[/INST]' }}{% endfor %}"
    )
    fmt = format_for(templates.tokenizer_with(template), TargetConfig("native"))
    (example,) = fmt.examples(tiny.LESSONS[2])
    assert fmt.parse(example.target).calls == tiny.LESSONS[2].turns[1].calls


def test_guidance_is_refused_by_the_familys_name():
    assert native("qwen3").has_grammar and not native("gemma4").has_grammar
    with pytest.raises(UsageError, match="no grammar for the Gemma 4 form"):
        native("gemma4").grammar([WEATHER], Constraint(), lambda _: None)


@pytest.mark.parametrize("name", templates.NAMES)
def test_our_target_stands_where_the_template_puts_an_answer(name):
    tokenizer = templates.tokenizer(name)
    if name in TAKE_ONLY_IMAGE_LISTS:
        with pytest.raises(UsageError, match="chat template"):
            format_for(tokenizer, TargetConfig())
        return
    fmt = format_for(tokenizer, TargetConfig())
    sample = tiny.LESSONS[0]
    prompt = fmt.example(sample, 3).prompt
    reply_so_far = prompt.rpartition("Result: 5")[2]
    assert "<think>" not in reply_so_far.rpartition("</think>")[2]
    assert name != "gptoss" or reply_so_far.endswith("<|channel|>final<|message|>")
    tools = [each.as_written() for each in sample.tools]
    options = {"chat_template": fmt.chat_template, "add_generation_prompt": True, "tokenize": False}
    assert tokenizer.apply_chat_template(to_messages(sample.turns[:3]), tools, **options) == prompt


@pytest.mark.parametrize(("name", "date"), [("gptoss", "2024-07-26"), ("llama3_2", "26 Jul 2024")])
@pytest.mark.parametrize("target", ["json", "native"])
def test_a_templates_date_is_fixed(name, date, target):
    tokenizer = templates.tokenizer(name)
    fmt = format_for(tokenizer, TargetConfig(target))
    assert date in fmt.prompt([WEATHER], [user("Go")])
    messages = [{"role": "user", "content": "Go"}]
    assert date in tokenizer.apply_chat_template(messages, chat_template=fmt.portable_template, tokenize=False)


def test_a_template_that_is_not_jinja_gets_a_message():
    for target in ("json", "native"):
        with pytest.raises(UsageError, match="chat template"):
            format_for(tiny.tokenizer("{% for m in messages %}"), TargetConfig(target))


@pytest.mark.parametrize("name", KNOWN)
def test_a_modelfile_holds_the_forms_call_and_none_of_the_marks_that_it_was_learned_with(name):
    fmt = native(name)
    text = modelfile(fmt, [SHIP], 4096, adds_bos=False)
    assert "$call.Function.Name" in text and SHIP.name in text
    assert "zz" not in text and "@@" not in text
