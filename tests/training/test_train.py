import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import tooltune
from tests import standins, tiny
from tests.tiny import WEATHER, calls, trace, user
from tooltune.config import TargetConfig
from tooltune.evaluation.engine import Evaluator
from tooltune.formats.frames import format_for
from tooltune.store.records import Counts, RunRecord
from tooltune.trace import Turn


def score_on(run, data, folder, **options):
    results = tooltune.evaluate(run, eval={"path": str(data), "max_new_tokens": 80, **options}, output_dir=str(folder))
    return tiny.metrics(results)["evals"][-1]["categories"]["own"]


def test_a_run_scores_every_epoch_and_leaves_a_plain_adapter(cli, quick):
    out = cli("train", *quick, "eval.limit=1", "output_dir=run", "trainer.adam_beta2=0.95", "lora.use_rslora=true").out
    found = tiny.metrics("run")
    assert [(each["name"], each["epoch"], each["split"]) for each in found["evals"]] == [
        ("epoch-0", 0, "dev"),
        ("epoch-1", 1, "dev"),
        ("epoch-2", 2, "dev"),
        ("test-base", 0, "test"),
        ("test-best", found["best"]["epoch"], "test"),
    ]
    assert all(
        len(tiny.read(f"run/eval/{each['name']}/predictions.jsonl")) == len(each["categories"]) == 7
        for each in found["evals"]
    )
    assert "BFCL V4, dev split, a fixed sample of 7 items" in out and "simple_javascript" in out
    assert found["compute"]["attention"] and found["compute"]["hub_kernels"] == []
    assert found["format_version"] == 1 and found["versions"]["trl"] and found["inputs"][0]["sha256"]
    assert {"config.yaml", "data_report.json", "report.html", "checkpoints"} <= {
        path.name for path in Path("run").iterdir()
    }
    assert AutoPeftModelForCausalLM.from_pretrained("run/adapter").peft_config["default"].use_rslora


def test_the_tuned_model_gives_back_what_it_learned(tuned, lessons, tmp_path):
    assert score_on(tuned, lessons, tmp_path / "e") == {
        "correct": 7,
        "strict": 7,
        "total": 7,
        "errors": {},
        "tool_name_accuracy": 1,
        "argument_f1": 1,
    }


def test_scoring_does_not_change_training(cli, quick, lessons):
    for name, extra in {"scored": f"eval.path={lessons}", "plain": "eval=none"}.items():
        cli("train", *quick, extra, "lora.lora_dropout=0.1", f"output_dir={name}")
    one, two = (
        Path(name, "checkpoints/checkpoint-4/adapter_model.safetensors").read_bytes() for name in ("scored", "plain")
    )
    assert one == two


def test_the_best_epoch_is_kept_and_a_failing_hook_loses_nothing(cli, quick, lessons, monkeypatch):
    score = Evaluator.score

    def scripted(self, run, name, benchmark, source, snapshot):
        if snapshot.epoch == 3:
            raise MemoryError("no room")
        record = score(self, run, name, benchmark, source, snapshot)
        record.categories["own"].strict = [7, 2, 5, 0, 3][snapshot.epoch]
        return record

    monkeypatch.setattr(Evaluator, "score", scripted)
    err = cli(
        "train",
        *quick,
        f"eval.path={lessons}",
        "trainer.num_train_epochs=4",
        "trainer.save_total_limit=9",
        "output_dir=run",
    ).err
    assert "Scoring epoch 3 failed" in err and tiny.metrics("run")["best"]["epoch"] == 2
    kept = Path("run/adapter/adapter_model.safetensors").read_bytes()
    assert kept == Path("run/checkpoints/checkpoint-4/adapter_model.safetensors").read_bytes()
    assert kept != Path("run/checkpoints/checkpoint-8/adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("last", "is_older_run", "kept"), [(84, False, 2), (82, False, 2), (80, False, 1), (84, True, 1)]
)
def test_an_earlier_epoch_must_beat_the_last_by_more_than_noise(
    cli, quick, lessons, monkeypatch, last, is_older_run, kept
):
    score = Evaluator.score

    def scripted(self, run, name, benchmark, source, snapshot):
        record = score(self, run, name, benchmark, source, snapshot)
        right = [29, 85, last][snapshot.epoch]
        record.unseen = Counts(correct=right, strict=right, total=100, errors={})
        if is_older_run:
            run.record.favours_last_epoch = RunRecord.model_fields["favours_last_epoch"].default
        return record

    monkeypatch.setattr(Evaluator, "score", scripted)
    cli("train", *quick, f"eval.path={lessons}", "trainer.num_train_epochs=2", "output_dir=run")
    assert json.loads(Path("run/adapter/tooltune.json").read_text())["epoch"] == kept
    assert tiny.metrics("run")["score"] == [85, last][kept - 1] / 100


def test_a_validation_share_becomes_the_benchmark(cli, quick):
    cli(
        "train",
        *quick,
        "data.path=synth:traces:10",
        "data.validation=0.2",
        "trainer.num_train_epochs=1",
        "output_dir=run",
    )
    assert [each["name"] for each in tiny.metrics("run")["evals"]] == ["own-epoch-0", "own-epoch-1"]
    assert len(tiny.read("run/validation.jsonl")) == 2


def test_a_target_is_never_cut(cli, quick):
    tokenizer = tiny.tokenizer()
    fmt = format_for(tokenizer, TargetConfig())

    def with_prompt_of(size, *later):
        options = (
            trace([WEATHER], user("~" * n), calls(("weather", {"city": "~" * 12})), *later) for n in range(1, 300)
        )
        return next(each for each in options if len(tokenizer.encode(fmt.prompt(each.tools, each.turns[:1]))) == size)

    long = [with_prompt_of(300), with_prompt_of(245)]
    settings = [*quick, "data.path=in.jsonl", "trainer.max_length=256", "eval=none"]
    tiny.write("in.jsonl", long)
    assert "2 were too_long" in cli("train", *settings, code=2).err and not Path("runs").exists()
    tiny.write("in.jsonl", [*long, with_prompt_of(200, Turn("tool", "~" * 50), Turn("assistant", "Done."))])
    assert "2 too_long" in cli("train", *settings, "output_dir=run").err
    report = json.loads(Path("run/data_report.json").read_text())
    assert (report["kept"], report["steps"], report["steps_dropped"]) == (1, 1, {"too_long": 3})
    assert len(tiny.read("run/rejects.jsonl")) == 3


@pytest.mark.parametrize("template", [None, tiny.CHATML], ids=["no template", "untrained end token"])
def test_a_tuned_base_model_stops(template, lessons, tmp_path):
    from transformers import AutoModelForCausalLM

    base = tiny.save_model(tmp_path / "base", template, eos="<|endoftext|>")
    blank = AutoModelForCausalLM.from_pretrained(base)
    for layer in (blank.get_input_embeddings(), blank.get_output_embeddings()):
        layer.weight.data = layer.weight.data.index_fill(0, torch.arange(1, 8), 0)
    blank.save_pretrained(base)
    assert score_on(tiny.train_by_heart(base, lessons, tmp_path / "run"), lessons, tmp_path / "e")["strict"] == 7


def test_an_added_trigger_is_trained_saved_and_merged(cli, model, lessons, tmp_path):
    assert (
        "vLLM"
        in cli(
            "train",
            f"model.name={model}",
            f"data.path={lessons}",
            "target=hybrid",
            "target.trigger=<TOOL_CALLS>",
            "eval=none",
        ).err
    )
    run = tiny.train_by_heart(model, lessons, tmp_path / "run", target={"name": "hybrid", "trigger": "<TOOL_CALLS>"})
    assert sum("trainable_tokens" in name for name in tiny.weights(run)) == 2
    cli("export", run, "-o", "merged", "--merge")
    for number, (source, guided) in enumerate([(run, "off"), (run, "schema"), ("merged", "off")]):
        assert score_on(source, lessons, tmp_path / f"e{number}", guided=guided)["strict"] == 7
    assert AutoPeftModelForCausalLM.from_pretrained(run / "adapter").get_input_embeddings().weight.shape[0] == 901


def test_native_trains_and_counts_what_the_template_refuses(cli, lessons, tmp_path):
    base = tiny.save_model(tmp_path / "llama", "llama3_2", eos="<|eot_id|>")
    cli(
        "train",
        f"model.name={base}",
        f"data.path={lessons}",
        "target=native",
        "data.decontaminate=false",
        f"eval.path={lessons}",
        "eval.max_new_tokens=8",
        "eval.guided=schema",
        "trainer.num_train_epochs=2",
        "output_dir=run",
    )
    assert json.loads(Path("run/data_report.json").read_text())["dropped"] == {"template_refused": 1}
    assert len(tiny.metrics("run")["evals"]) == 3


@pytest.mark.parametrize("extra", ["model.bits=4", "model.bits=8", "lora=dora"])
def test_qlora_and_dora_lower_the_loss_and_reload(cli, quick, lessons, extra):
    cli(
        "train",
        *quick,
        extra,
        "eval=none",
        "trainer.max_steps=12",
        "trainer.learning_rate=5e-3",
        "trainer.per_device_train_batch_size=5",
        "output_dir=run",
    )
    history = tiny.metrics("run")["history"]
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]
    cli("eval", "run", f"eval.path={lessons}", "eval.max_new_tokens=8")
    (record,) = tiny.metrics("run")["evals"]
    assert record["categories"]["own"]["total"] == 7 and "failed" not in record["categories"]["own"]["errors"]


def test_a_loss_that_is_not_finite_stops_the_run(cli, quick):
    err = cli("train", *quick, "eval=none", "trainer.learning_rate=1e30", "output_dir=run", code=1).err
    assert "not finite" in err and tiny.metrics("run")["status"] == "failed"


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("data.path=missing.json", "missing.json does not exist"),
        ("data.path=notes.txt", "not_json"),
        ("data.limt=3", "Did you mean limit"),
        ("sede=3", "Did you mean seed"),
        ("seed=abc", "seed"),
        ("trainer.learning_rat=1", "Did you mean learning_rate"),
        ("trainer.learning_rate=fast", "not a number"),
        ("trainer.packing=true", "trainer.packing cannot be set"),
        ("lora.rank=4", "lora.rank is not an option"),
        ("model.name=./none", "does not exist"),
        ("model=gpt", "model.name="),
        ("target=xml", "target=xml is not known"),
        ("target=native", "ignores tools"),
        ("eval.categories=[rest]", "retired"),
        ("eval.guided=yes", "eval.guided=yes"),
        ("seed=1,2", "-m"),
        ("output_dir=.", "already in use"),
    ],
)
def test_a_mistake_gets_one_message_before_any_training(cli, quick, word, said):
    Path("notes.txt").write_text("Plain words.\n")
    result = cli("train", *quick, *([] if word.startswith("target=") else ["target=json"]), word, code=2)
    assert said in result.err and len(result.err.splitlines()) == 1 and not Path("runs").exists()


def test_an_unknown_model_on_the_hub(tmp_path, lessons):
    with standins.serving(hub := standins.Hub()) as url:
        done = tiny.run(
            "train", "model.name=org/none", f"data.path={lessons}", cwd=tmp_path, code=2, **hub.env(url, tmp_path)
        )
    assert done.stderr.startswith("error: The model org/none cannot be loaded") and len(done.stderr.splitlines()) == 1


def test_remote_code_runs_only_when_asked(cli, quick, tmp_path):
    (folder := tmp_path / "custom").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}))
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "model.trust_remote_code=true" in cli("train", *quick, f"model.name={folder}", code=2).err
    assert not (tmp_path / "ran").exists()


def test_runs_never_share_a_folder(cli, quick):
    for _ in range(2):
        cli("train", *quick, "eval=none", "trainer.max_steps=1")
    assert len(list(Path("runs").glob("*/adapter"))) == 2


def test_a_dry_run_needs_no_weights(cli, quick, tmp_path):
    (tiny.save_model(tmp_path / "light") / "model.safetensors").unlink()
    settings = [*quick, "model.name=light", "dry_run=true"]
    out = cli("train", *settings).out
    assert "Read 5 records" in out and "⟦[{" in out and "4 updates of 4 traces" in out and not Path("runs").exists()
    assert "lora.target_modules" in cli("train", *settings, "lora.target_modules=[none]", code=2).err


def test_stock_trl_trains_on_converted_rows(cli, model, lessons):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    cli("convert", lessons, "-o", "rows.jsonl", "--target", "json")
    args = SFTConfig("stock", use_cpu=True, bf16=False, max_steps=1, save_strategy="no")
    trainer = SFTTrainer(str(model), args, train_dataset=Dataset.from_list(tiny.read("rows.jsonl")))
    assert len(trainer.train_dataset) == 7 and trainer.train().training_loss > 0


@pytest.mark.real_model
def test_a_short_run_of_the_real_model(cli):
    settings = [
        "trainer.num_train_epochs=1",
        "trainer.per_device_train_batch_size=1",
        "eval.limit=2",
        "eval.max_new_tokens=24",
    ]
    err = cli("train", "quickstart", "data.path=synth:toolbench:3", *settings, "output_dir=run").err
    found = tiny.metrics("run")
    assert "warning" not in err and len(found["evals"]) == 2 and len(found["model"]["revision"]) == 40
    assert found["history"][0]["loss"] < 2
    assert any(weight.any() for name, weight in tiny.weights("run").items() if "lora_B" in name)
