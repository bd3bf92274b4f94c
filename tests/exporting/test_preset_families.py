"""Each preset's family, as a tiny random model, from training to a tool loop in the real llama.cpp and Ollama."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import tooltune
from tests import tiny
from tests.exporting import families
from tests.exporting.test_runtimes import LESSON, pytestmark  # noqa: F401
from tooltune.exporting import export, gguf

PRESETS = Path(__file__).parents[2] / "conf/model"
# Llama 3 makes one call at a time.
_ASKING, _CALLING, _RESULT, _, _ANSWER = LESSON.turns
SERIAL_LESSON = replace(LESSON, turns=(_ASKING, replace(_CALLING, calls=_CALLING.calls[:1]), _RESULT, _ANSWER))


@pytest.fixture
def converter(once, monkeypatch):
    """The converter knows a pre-tokenizer by the hash of its real vocabulary. A copy is told those of the tiny ones."""

    def copy(cache):
        source = gguf.Toolchain.find("f16").converter.parent
        base = shutil.copytree(source, cache / source.name) / "conversion/base.py"
        named = 'res = "qwen2" if "Qwen" in type(tokenizer).__name__ else "gpt-2"'
        base.write_text(base.read_text().replace("res = None", named, 1))

    monkeypatch.setenv("TOOLTUNE_CACHE", str(once("converter", copy)))


def test_every_preset_has_its_family_here():
    assert not [file.stem for file in PRESETS.glob("*.yaml") if not file.stem.startswith(tuple(families.FAMILIES))]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_trains_and_its_gguf_does_the_task_with_the_prompts_of_training(tmp_path, converter, family):
    preset = yaml.safe_load(next(PRESETS.glob(f"{family}*.yaml")).read_text())
    lesson = tiny.write(tmp_path / "lesson.jsonl", [SERIAL_LESSON if family == "llama-3.2" else LESSON])
    run = tooltune.train(
        model=preset | {"name": str(families.save(tmp_path / "base", family))},
        data={"path": f"{lesson}@weight=80", "decontaminate": False, "replay": 0},
        target={"name": "auto"},
        trainer={"num_train_epochs": 1, "learning_rate": 1e-2, "per_device_train_batch_size": 1, "save_steps": 1000},
        eval={"enabled": False, "max_new_tokens": 200},
        output_dir=str(tmp_path / "run"),
    )
    assert tiny.metrics(run)["target"] == ("json" if family in ("smollm2", "gemma-3") else "native")
    checks = export.export(str(run), tmp_path / "out", export.Options(gguf="f16", traces=lesson))
    said = "\n".join(checks.lines())
    in_llama_cpp, in_ollama = (check.agreement for check in checks.gguf.runtimes)
    assert in_llama_cpp.same_prompts == in_llama_cpp.steps == 2, said
    # For some architectures Ollama splits words by the real vocabulary's rule, which the tiny one does not have.
    assert in_ollama.steps == 2 and in_ollama.prompt_difference in ("", "the text is the same, but not its tokens."), (
        said
    )
    passed = [player for player, (verdict,) in checks.acceptance.verdicts.items() if verdict.strict]
    if family == "functiongemma":
        assert passed == ["adapter", "f16 in Ollama"] and "does not read FunctionGemma's form" in said, said
    else:
        assert passed == ["adapter", "f16 in llama.cpp", "f16 in Ollama"], said
    assert ('"reasoning_effort": "none"' in (tmp_path / "out/README.md").read_text()) == (family == "gemma-4")
