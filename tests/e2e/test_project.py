"""The shipped recipes, configs, packaging and help."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tooltune.cli import recipes
from tooltune.config import Config, StudyRun, ToolformerRun, checked
from tooltune.study import plan
from tooltune.training.args import lora_config, trainer_args

ROOT = Path(__file__).parents[2]
COMMANDS = [
    "generate",
    "relabel",
    "train",
    "eval",
    "toolformer",
    "study",
    "recipes",
    "convert",
    "inspect",
    "synth",
    "sample",
    "score",
    "report",
    "export",
    "publish",
    "serve",
    "chat",
]
GROUPS = [
    f"{path.parent.name}={path.stem}" for path in sorted(ROOT.glob("conf/*/*.yaml")) if path.parent.name != "accelerate"
]


@pytest.mark.parametrize("word", [name for name in recipes.shipped() if "/" not in name] + GROUPS)
def test_every_recipe_and_config_composes(cli, word):
    command, kind = ("toolformer", ToolformerRun) if word.startswith("toolformer") else ("train", Config)
    if "=" not in word and "study" in recipes.load(recipes.find(word)):
        command, kind = "study", StudyRun
    config = checked(kind, yaml.safe_load(cli(command, word, "--cfg", "job").out))
    if command == "study":
        assert plan.findings(config, plan.scorings(plan.arms(config)))
    assert trainer_args(config).trl.learning_rate > 0 and lora_config(config.lora, config.model).r > 0
    assert config != kind() or word.partition("=")[2] in ("default", "bfcl", "none", "auto", "granite-4.0-350m")


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "multi_node"])
def test_accelerate_reads_its_configs(cli, name):
    from accelerate.commands.config.config_args import load_config_from_file

    Path("config.yaml").write_text(cli("recipes", f"accelerate/{name}").out)
    assert load_config_from_file("config.yaml").num_processes > 1


def test_the_users_file_and_overrides_win(cli):
    Path("quickstart.yaml").write_text("target: hybrid\nmodel: {name: mine, bits: 4}\ntrainer: {learning_rate: 1e-5}\n")
    found = yaml.safe_load(
        cli(
            "train",
            "quickstart.yaml",
            "model=qwen3-1.7b",
            "trainer.weight_decay=0.1",
            "data.path=łódź.json@limit=3",
            "--cfg",
            "job",
        ).out
    )
    assert (found["target"]["name"], found["model"]["name"], found["model"]["bits"]) == ("hybrid", "Qwen/Qwen3-1.7B", 4)
    assert (float(found["trainer"]["learning_rate"]), found["trainer"]["weight_decay"], found["data"]["path"]) == (
        1e-5,
        0.1,
        "łódź.json@limit=3",
    )


def test_help_and_data_commands_import_nothing_slow(tmp_path):
    code = f"""
import contextlib, json, sys
from tooltune.cli.main import main
for name in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
after_help = list(sys.modules)
main(["convert", "synth:traces:2", "-o", "out.jsonl"])
print(json.dumps([after_help, list(sys.modules)]))
"""
    out = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    after_help, after_convert = json.loads(out.splitlines()[-1])
    assert out.count("usage: tooltune") == len(COMMANDS)
    assert not {"hydra", "numpy", "rich"} & set(after_help) and not {"torch", "transformers"} & set(after_convert)


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        path.parent.relative_to(ROOT).parts
        for top in ("tooltune", "data_prep", "conf", "recipes")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    assert set(listed) == {".".join(parts if parts[0] == "tooltune" else ("tooltune", *parts)) for parts in found}
