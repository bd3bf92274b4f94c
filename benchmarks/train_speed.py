"""tooltune against stock SFTTrainer: the same model, LoRA, token ids, labels, threads and optimizer steps."""

import argparse
import math
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from benchmarks.common import MODEL, isolated, peak_megabytes, report
from tooltune.config import Config
from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.synth.catalogue import Variant, entries, sentence
from tooltune.data_prep.synth.scenes import exchange
from tooltune.trace import Trace
from tooltune.training.examples import Encoded, Tokens, group_of, join_steps, tokenise

# Each comparison: the work, and whether TRL gets one row for each step or conversations merged beforehand.
COMPARISONS = {
    "toolbench_rows": ("toolbench", False),
    "toolbench_merged": ("toolbench", True),
    "fixed_tools": ("fixed_tools", False),
    "xlam": ("xlam", False),
}
# TRL's candidates. The fastest is the baseline.
SETTINGS = {"cpu": ["one_row", "packed"], "cuda": ["padded", "packed"]}


@dataclass
class Work:
    dataset: list[Encoded]
    rows: list[Tokens]
    traces_per_step: int


def fixed_tools(queries: int) -> list[Trace]:
    rng = Random(0)
    variants = [Variant(entry, rng) for entry in rng.sample(entries(), 20)]
    traces = []
    for variant in rng.choices(variants, k=queries):
        values = variant.values()
        trace = exchange([], sentence(variant.request(values), rng), [variant.call(values)], rng)
        traces.append(replace(trace, tools=tuple(each.tool for each in variants)))
    return traces


def load_work(name: str, arguments: argparse.Namespace) -> Work:
    from tooltune.formats.frames import format_for

    tokenizer = _tokenizer(arguments.tokenizer)
    if name == "fixed_tools":
        traces, per_step = fixed_tools(32), 16
    elif name == "toolbench":
        everything = read_traces(arguments.data / "toolbench/rows.json")[0]
        traces, per_step = [everything[number] for number in arguments.traces or range(len(everything))], 4
    else:
        traces, per_step = read_traces(arguments.data / "xlam/xlam.jsonl")[0][: arguments.xlam_rows], 8
    steps = [list(each.values()) for each in tokenise(traces, format_for(tokenizer, Config().target), tokenizer)]
    dataset = [join_steps(each, group_of(trace)) for each, trace in zip(steps, traces, strict=True)]
    return Work(dataset, [join_steps([step]).sequences[0] for each in steps for step in each], per_step)


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def _model(device: str, bf16: bool) -> Any:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Qwen2Config

    torch.manual_seed(0)
    if device == "cpu":
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if bf16 else torch.float32)
    else:  # Qwen2.5-1.5B's shape with random weights, so nothing is downloaded.
        shape = {"num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2}
        config = Qwen2Config(hidden_size=1536, intermediate_size=8960, tie_word_embeddings=True, **shape)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **Config().lora))


def _stock(model: Any, tokenizer: Any, rows: list[Tokens], steps: int, setting: str, common: dict[str, Any]) -> Any:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    ids = [row.ids.tolist() for row in rows]
    labels = [
        [token if on else -100 for token, on in zip(each, row.labelled, strict=True)]
        for each, row in zip(ids, rows, strict=True)
    ]
    # Packs are never shorter than the longest row, so nothing is cut.
    length = max(*map(len, ids), 1024 if common["use_cpu"] else 4096)
    batch = min(4, math.ceil(len(rows) / steps)) if setting == "padded" else 1
    options = {"packing": setting == "packed", "max_length": length, "per_device_train_batch_size": batch}
    options |= {"pad_to_multiple_of": None} if common["use_cpu"] else {}
    data = Dataset.from_dict({"input_ids": ids, "labels": labels})
    trainer = SFTTrainer(
        model,
        SFTConfig(activation_checkpointing=False, **options, **common),
        train_dataset=data,
        processing_class=tokenizer,
    )
    assert sum(label != -100 for row in trainer.train_dataset["labels"] for label in row) == sum(
        row.labelled.sum() for row in rows
    )
    trainer.args.gradient_accumulation_steps = math.ceil(len(trainer.train_dataset) / batch / steps)
    return trainer


def epoch(work: Work, merged: bool, setting: str, arguments: argparse.Namespace) -> dict[str, float]:
    """One epoch, by TRL with this setting or by tooltune. tooltune's time includes its start-up check."""
    import torch
    from trl import SFTConfig

    from tooltune.config import SharingConfig
    from tooltune.ranks import Ranks
    from tooltune.training.trainer import TreeTrainer

    cuda, sys.stdout = arguments.device == "cuda", sys.stderr
    model, tokenizer = _model(arguments.device, arguments.bf16), _tokenizer(arguments.tokenizer)
    with torch.no_grad():  # Pages the weights in.
        model(torch.ones(1, 8, dtype=torch.long, device=model.device))
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "use_cpu": not cuda,
            "bf16": cuda or arguments.bf16,
            "num_train_epochs": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        started = time.perf_counter()
        if setting == "tooltune":
            skip = {"dataset_kwargs": {"skip_prepare_dataset": True}, "activation_checkpointing": False}
            args = SFTConfig(per_device_train_batch_size=work.traces_per_step, **skip, **common)
            trainer = TreeTrainer(
                model, args, tokenizer, work.dataset, SharingConfig(attention=arguments.attention), Ranks()
            )
        else:
            rows = [tokens for trace in work.dataset for tokens in trace.sequences] if merged else work.rows
            trainer = _stock(
                model, tokenizer, rows, math.ceil(len(work.dataset) / work.traces_per_step), setting, common
            )
            started = time.perf_counter()
        loss = trainer.train().training_loss
        seconds = time.perf_counter() - started
    memory = torch.cuda.max_memory_allocated() / 2**20 if cuda else peak_megabytes()
    return {"seconds": round(seconds, 2), "megabytes": round(memory), "loss": round(loss, 4)}


def compare(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    kind, merged = COMPARISONS[name]
    work = load_work(kind, arguments)
    lengths = sorted(
        len(tokens.ids) for tokens in ([t for trace in work.dataset for t in trace.sequences] if merged else work.rows)
    )
    # Where no two rows fit in a pack, packing is the same as one row at a time.
    packs = arguments.device == "cuda" or lengths[0] + lengths[1] <= max(1024, lengths[-1])
    settings = [each for each in SETTINGS[arguments.device] if packs or each != "packed"]
    runs: dict[str, list[dict[str, float]]] = {each: [] for each in [*settings, "tooltune"]}
    for _ in range(arguments.repeats):
        for setting in [*settings, "tooltune"]:
            runs[setting].append(isolated(epoch, work, merged, setting, arguments))
            print(name, setting, runs[setting][-1], file=sys.stderr, flush=True)
        settings = [min(settings, key=lambda each: runs[each][0]["seconds"])]
    pairs = list(zip(runs[settings[0]], runs["tooltune"], strict=True))
    return {
        "traces": len(work.dataset),
        "baseline_tokens": sum(lengths),
        "baseline": settings[0],
        "speed_up": round(median(stock["seconds"] / ours["seconds"] for stock, ours in pairs), 2),
        "memory_ratio": round(median(ours["megabytes"] / stock["megabytes"] for stock, ours in pairs), 2),
        "runs": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds toolbench/rows.json and xlam/xlam.jsonl")
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--repeats", type=int, default=3)
    # These two repeat their tokens about as often as the 13 example traces do as a whole: 2.8 times.
    parser.add_argument(
        "--traces", type=int, nargs="*", default=[5, 9], help="ToolBench traces by number; none for all"
    )
    parser.add_argument("--xlam-rows", type=int, default=8)
    parser.add_argument("--device", choices=SETTINGS, default="cpu")
    parser.add_argument("--bf16", action="store_true", help="both sides in bf16, for a CPU with such instructions")
    parser.add_argument("--attention", choices=["sdpa", "flex"], default="sdpa")
    parser.add_argument("--tokenizer", default=MODEL, help="a local folder, on a machine with no Hub")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    setup = {"device": arguments.device} | ({"bf16": True} if arguments.bf16 else {})
    report(setup | {name: compare(name, arguments) for name in arguments.only}, arguments.output)


if __name__ == "__main__":
    main()
