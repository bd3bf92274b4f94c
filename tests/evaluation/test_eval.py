import json
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import save_file

from tests import tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.config import EndpointConfig, EvalConfig, ModelConfig, TargetConfig
from tooltune.envs import bfcl
from tooltune.envs.scorers import steps
from tooltune.evaluation import naming
from tooltune.formats.base import EDITION
from tooltune.formats.frames import format_for
from tooltune.inference import adapters, models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.batch import Row
from tooltune.inference.decoding import decode
from tooltune.inference.local import LocalPolicy
from tooltune.inference.request import Request, Sampling
from tooltune.inference.shots import Shots
from tooltune.utils.files import digest


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 8}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_batched_decoding_equals_generate(kind, options):
    model, rng = tiny.random_model(kind, **options).eval(), Random(0)
    prefix = rng.choices(range(3, 64), k=9)
    rows = [
        Row(prefix + rng.choices(range(3, 64), k=rng.randint(0, 90)), limit=rng.choice([2, 3, 3, 5, 5, 5, 130]))
        for _ in range(20)
    ]
    assert sum(bool(row.status) for row in decode(model, rows, [2], batch_size=12)) == len(rows)
    for row in rows:
        ids = torch.tensor([row.prompt])
        wanted = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=row.limit,
            do_sample=False,
            eos_token_id=2,
            pad_token_id=2,
        )
        assert row.new + [2] * (row.status == "ok") == wanted[0, len(row.prompt) :].tolist()


def test_a_base_model_is_stopped_where_it_starts_the_next_turn():
    class Scripted(LocalPolicy):
        def row(self, request):
            row = super().row(request)
            row.choose = lambda *_: script[len(row.new)]
            return row

    tokenizer = tiny.tokenizer(None)
    loaded = models.LoadedModel(
        tiny.random_model(vocabulary=len(tokenizer)), tokenizer, format_for(tokenizer, TargetConfig())
    )
    script = loaded.encode('[{"name": "weather", "arguments": {"city": "Oslo"}}]' + "\n### User\nAnd in Bergen?" * 20)
    ((_, reply),) = Scripted(loaded).replies(
        [Request((WEATHER,), (user("Weather in Oslo?"),), sampling=Sampling(len(script)))]
    )
    assert (reply.status, [call.arguments for call in reply.calls]) == ("ok", [{"city": "Oslo"}])


def test_the_whole_benchmark_has_its_test_part_beside_it(cli, model):
    words = ["eval", f"model.name={model}", "eval.categories=live_parallel", "eval.max_new_tokens=2", "output_dir=e"]
    out = cli(*words, "eval.split=all").out
    cli(*words, "eval.limit=null")
    whole, test = json.loads(Path("e/metrics.json").read_text())["evals"]
    assert whole["test_part"] == test["categories"] != whole["categories"]
    assert "all split, 16 items" in out and "test split, 12 items" in out


def test_an_evaluation_goes_on_and_is_scored_again_without_the_model(cli, tuned, lessons, monkeypatch):
    words = ["eval", tuned, f"eval.path={lessons}", "output_dir=e"]
    cli(*words)
    (file,) = Path("e").glob("eval/*/predictions.jsonl")
    whole = file.read_bytes().splitlines(keepends=True)
    marked = json.dumps(json.loads(whole[0]) | {"calls": [], "text": "saved"}).encode() + b"\n"
    file.write_bytes(marked + whole[1] + whole[2][:20])
    cli(*words)
    assert file.read_bytes().splitlines(keepends=True) == [marked, *whole[1:]]
    monkeypatch.setattr(models, "load", None)
    cli(*words)
    (record,) = tiny.metrics("e")["evals"]
    assert record["categories"]["own"]["errors"] == {"no call": 1}


def test_other_settings_or_another_model_never_mix_in(cli, tuned, model, lessons):
    for guided in ("off", "json"):
        cli("eval", tuned, f"eval.path={lessons}", "output_dir=e", f"eval.guided={guided}")
    assert [each["guided"] for each in tiny.metrics("e")["evals"]] == ["off", "json"]
    assert "another model" in cli("eval", f"model.name={model}", f"eval.path={lessons}", "output_dir=e", code=2).err
    assert "trained with target=json, not hybrid" in cli("eval", tuned, "target=hybrid", code=2).err


@pytest.mark.parametrize("damage", ["weights", "config"])
def test_an_adapter_that_matches_nothing_is_an_error(cli, tuned, damage):
    shutil.copytree(tuned / "adapter", "odd")
    if damage == "weights":
        save_file(
            {name.replace("layers", "blocks"): value for name, value in tiny.weights(tuned).items()},
            "odd/adapter_model.safetensors",
        )
    else:
        config = Path("odd/adapter_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["c_attn"]}))
    assert "base model" in cli("eval", "odd", "eval.limit=1", "output_dir=e", code=2).err
    assert not Path("e/metrics.json").exists() or not tiny.metrics("e")["evals"]


def test_shots_are_fixed_or_similar_and_never_the_question_itself():
    def asked(query, similar):
        request = Shots(tiny.LESSONS, 1, similar).add(Request((tiny.NOTE,), (user(query),)))
        return request.turns[0].content, [each.name for each in request.shown]

    assert asked("Rome and Paris?", False) == ("What is 2 + 3?", ["add"])
    assert asked("Rome and Paris?", True) == ("Oslo and Rome?", ["weather"])
    assert asked("Oslo and Rome?", True)[0] != "Oslo and Rome?"


def test_every_bfcl_item_keeps_its_released_fingerprint():
    """Saved evaluations are found by this text. It changes only if the model is shown something else."""
    items = bfcl.load(None).everything()
    assert digest([naming.item_text(item) for item in items])[:16] == "593eebb09ae30d11"


def test_a_few_shot_evaluation_keeps_its_released_name():
    spec = ModelSpec(ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"), TargetConfig())
    config = EvalConfig(shots=2, shots_path="any", guided="json")
    benchmark = steps.benchmark(tiny.LESSONS, None)
    name = naming.evaluation_name(naming.identify(spec, config.endpoint), config, tiny.LESSONS, benchmark, EDITION)
    assert name == "held-out-481e36ba"


def test_results_under_the_home_folder_are_continued(cli, tuned, lessons, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for guided in ("off", "json"):
        cli("eval", tuned, f"eval.path={lessons}", f"eval.guided={guided}", "output_dir=~/scores")
    assert len(tiny.metrics(tmp_path / "scores")["evals"]) == 2


def test_a_request_carries_its_sampling(tuned):
    policy = LocalPolicy(models.load(adapters.find(str(tuned), ModelConfig(), TargetConfig())))
    lesson = tiny.LESSONS[2]
    ways = [Sampling(), Sampling(3), Sampling(8, 50, seed=1), Sampling(8, 50, seed=1), Sampling(8, 50, seed=2)]
    replies = dict(policy.replies([Request(lesson.tools, lesson.turns[:1], sampling=way) for way in ways]))
    greedy, short, drawn, drawn_again, other_seed = (replies[index] for index in range(len(ways)))
    assert greedy.calls == lesson.turns[1].calls
    assert short.status == "cut_off" and greedy.text.startswith(short.text)
    assert drawn == drawn_again != other_seed


def test_an_evaluation_goes_on_with_the_prompts_that_it_began_with(cli, model, lessons, monkeypatch):
    editions = []
    row = LocalPolicy.row
    monkeypatch.setattr(
        LocalPolicy, "row", lambda self, request: editions.append(self.loaded.fmt.frame.edition) or row(self, request)
    )
    words = ["eval", f"model.name={model}", f"eval.path={lessons}", "eval.limit=1", "eval.max_new_tokens=1"]
    cli(*words, "output_dir=e")
    released = {key: value for key, value in tiny.metrics("e").items() if key != "template_edition"}
    Path("e/metrics.json").write_text(json.dumps(released))
    shutil.rmtree("e/eval")
    cli(*words, "output_dir=e")
    assert editions == [EDITION, 1]


def test_a_schema_that_is_only_written_differently_is_another_evaluation():
    def name(tool, edition):
        benchmark = steps.benchmark([trace([tool], user("Oslo?"), calls(("weather", {"city": "Oslo"})))], None)
        model = naming.identify(ModelSpec(ModelConfig(), TargetConfig()), EndpointConfig())
        return naming.evaluation_name(model, EvalConfig(), [], benchmark, edition)

    reordered = replace(WEATHER, written=dict(reversed(WEATHER.parameters.items())))
    assert name(reordered, 1) == name(WEATHER, 1) == name(WEATHER, 2) != name(reordered, 2)
