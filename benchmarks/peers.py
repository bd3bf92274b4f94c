"""ms-swift and LLaMA-Factory as baselines. Each pins other libraries, so it runs from an environment of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from benchmarks.workloads import Data, Workload
from tooltune.config import Config
from tooltune.trace import Json
from tooltune.utils.files import write_json, write_jsonl

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
_MESSAGE = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", re.DOTALL)


def _conversations(data: Data) -> list[Json]:
    """Our sequences as ChatML messages, from which a peer makes the same tokens and labels."""
    texts = [data.tokenizer.decode(datum.ids.tolist()) for example in data.dataset for datum in example.datums]
    return [
        {"messages": [{"role": role, "content": words} for role, words in _MESSAGE.findall(text)]} for text in texts
    ]


def _ms_swift(environment: Path, folder: Path, common: Json) -> list[str]:
    own = {
        "model": folder / "model",
        "model_type": "llama",
        "use_hf": True,
        "dataset": folder / "data.jsonl",
        "add_version": False,
    }
    own |= {"tuner_type": "lora", "target_modules": "all-linear", "torch_dtype": "float32", "attn_impl": "sdpa"}
    own |= {"max_length": 8192, "use_logits_to_keep": True}
    own["check_model"] = False  # It would report the model to ModelScope.
    return [str(environment / "bin/swift"), "sft", *_flags(common | own)]


def _llama_factory(environment: Path, folder: Path, common: Json) -> list[str]:
    tags = {f"{key}_tag": key for key in ("role", "content", "user", "assistant", "system")}
    about = {"file_name": "data.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    write_json(folder / "dataset_info.json", {"data": about})
    own = {
        "model_name_or_path": folder / "model",
        "dataset": "data",
        "dataset_dir": folder,
        "stage": "sft",
        "do_train": True,
    }
    own |= {"finetuning_type": "lora", "lora_target": "all", "flash_attn": "sdpa"}
    own |= {"cutoff_len": 8192, "disable_gradient_checkpointing": True}
    return [str(environment / "bin/llamafactory-cli"), "train", *_flags(common | own)]


PEERS = {"ms-swift": _ms_swift, "llama-factory": _llama_factory}


def _flags(settings: Json) -> list[str]:
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def run_peer(name: str, environment: Path, workload: Workload, data: Data, shared: Json) -> Json:
    """One row at a time with no checkpointing, which is fastest on a CPU. The time is that of the updates alone."""
    lora = Config().lora
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jsonl(folder / "data.jsonl", _conversations(data))
        # LLaMA-Factory trains in the precision of the files, and bf16 is slow on most CPUs.
        AutoModelForCausalLM.from_pretrained(workload.model, dtype="float32").save_pretrained(folder / "model")
        data.tokenizer.save_pretrained(folder / "model")
        common = shared | {
            "template": "chatml",
            "lora_rank": lora["r"],
            "lora_alpha": lora["lora_alpha"],
            "lora_dropout": 0,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": workload.per_update,
            "num_train_epochs": workload.epochs,
            "gradient_checkpointing": False,
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
            "include_num_input_tokens_seen": True,
            "save_strategy": "epoch",
            "output_dir": folder / "out",
        }
        command = PEERS[name](environment, folder, common)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, text=True, env=os.environ | _OFFLINE)
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        print(output, file=sys.stderr)
        if status:
            raise RuntimeError(f"{name} failed; its output is above.")
        state = json.loads(next(folder.glob("out/checkpoint-*/trainer_state.json")).read_text())
    return {
        "seconds": round(float(re.findall(r"'train_runtime': '?([\d.]+)", output)[-1]), 2),
        "megabytes": round(usage.ru_maxrss / 1024),
        "updates": state["global_step"],
        "tokens": state["num_input_tokens_seen"],
        "training_loss": round(float(re.findall(r"'train_loss': '?([\d.]+)", output)[-1]), 3),
    }
