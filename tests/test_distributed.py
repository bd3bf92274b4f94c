"""FSDP2 and DDP on two real ranks, against one process."""

from pathlib import Path

import pytest

from tests import forked, tiny


def with_fsdp(*words, **env):
    program = Path(__file__).with_name("fsdp_on_cpus.py").read_text()
    return forked.run(*words, ranks=2, program=program, **env)


def assert_same_adapters(first, second):
    one, two = tiny.weights(first), tiny.weights(second)
    assert one.keys() == two.keys()
    assert all((one[name] - two[name]).norm() <= 1e-3 * one[name].norm() for name in one)


def predictions(run):
    return {file.parent.name: tiny.read(file) for file in Path(run).glob("eval/*/predictions.jsonl")}


@pytest.mark.parametrize(("tied", "only_rank_0_loads"), [(False, "false"), (True, "true")])
def test_fsdp2_gives_the_adapter_and_the_scores_of_one_process(cli, quick, tied, only_rank_0_loads):
    base = tiny.save_model(Path("base"), kind="granite", logits_scaling=2.0, tie_word_embeddings=tied)
    scoring = ["eval.categories=[multiple]", "eval.limit=3", "eval.max_new_tokens=6"]
    settings = ["train", *quick, f"model.name={base}", *scoring, "sharing.token_budget=150", "trainer.use_cpu=true"]
    cli(*settings, "trainer.per_device_train_batch_size=4", "output_dir=one")
    settings += ["trainer.per_device_train_batch_size=2", "output_dir=two"]
    done = with_fsdp(*settings, FSDP_CPU_RAM_EFFICIENT_LOADING=only_rank_0_loads)
    assert done.stdout.count("Holds 50% of the weights.") == 2
    assert_same_adapters("one", "two")
    assert predictions("one") == predictions("two") and len(predictions("two")) == 5


def test_multimodal_gemma_trains_under_ddp(cli, quick, tmp_path):
    """Gemma 4's last layer takes its keys and values from an earlier one."""
    base = tiny.save_multimodal(Path("base"), "gemma4")
    settings = ["train", *quick, f"model.name={base}", "eval=none", "trainer.use_cpu=true"]
    cli(*settings, "trainer.per_device_train_batch_size=4", "output_dir=one")
    forked.run(*settings, "trainer.per_device_train_batch_size=2", "output_dir=two", cwd=tmp_path, ranks=2)
    assert_same_adapters("one", "two")
