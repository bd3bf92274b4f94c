"""`method=dpo` against stock DPOTrainer: the same model, LoRA, token ids, threads and update."""

import argparse
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer

from benchmarks.common import MODEL, isolated, peak_megabytes, report
from benchmarks.workloads import load_model
from tooltune.config import Config
from tooltune.data_prep.pipeline import read_traces
from tooltune.formats.frames import format_for
from tooltune.ranks import Ranks
from tooltune.trace import Json, Trace, as_history
from tooltune.training.args import trainer_args
from tooltune.training.data.datum import Datum, Example, join_steps
from tooltune.training.data.tokenize import tokenise
from tooltune.training.prefix_tree.forward import Forward
from tooltune.training.prefix_tree.micro_batches import PaddedPacker
from tooltune.training.trainer import TreeTrainer

_SHARED_SETTINGS = {"learning_rate": 5e-5, "lr_scheduler_type": "constant", "warmup_steps": 0, "num_train_epochs": 1}
_SHARED_SETTINGS |= {"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
# TRL's pairs in one forward pass. Each is tried on a few pairs, and the fastest is the baseline.
_STOCK_BATCHES = (1, 2)
_TRIAL_PAIRS = 4


class _Tokenised(DPOTrainer):
    """Takes ids as they are. Its training is stock."""

    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        return dataset


def load_pairs(file: Path, count: int, tokenizer: PreTrainedTokenizerBase) -> list[Datum]:
    """One from each trace, so that pairs share no more than traces do. The rejected side is another of its steps."""
    rng = Random(0)
    sides: list[Trace] = []
    for trace in [trace for trace in read_traces(file)[0] if len(trace.targets) > 1][:count]:
        step, other = rng.sample(trace.targets, 2)
        history = as_history(trace.turns[:step])
        sides += [replace(trace, turns=(*history, trace.turns[place])) for place in (step, other)]
    steps = tokenise(sides, format_for(tokenizer, Config().target), tokenizer)
    rows = [join_steps(list(each.values())).datums[0] for each in steps]
    return [replace(chosen, rejected=rejected) for chosen, rejected in zip(rows[::2], rows[1::2], strict=True)]


def _stock(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, pairs: list[Datum], batch: int, out: str
) -> DPOTrainer:
    rows = [
        {
            "prompt_ids": pair.ids[~pair.labelled].tolist(),
            "chosen_ids": pair.labels.tolist(),
            "rejected_ids": pair.rejected.labels.tolist(),
        }
        for pair in pairs
    ]
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": len(pairs) // batch}
    fastest = {"activation_checkpointing": False, "max_length": None, "pad_to_multiple_of": None}
    args = DPOConfig(out, **sizes, **fastest, **_SHARED_SETTINGS)
    return _Tokenised(model, None, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def _ours(model: PeftModel, tokenizer: PreTrainedTokenizerBase, pairs: list[Datum], out: str) -> TreeTrainer:
    config = Config(method="dpo")
    config.trainer |= _SHARED_SETTINGS | {"per_device_train_batch_size": len(pairs)}
    args = trainer_args(config)
    args.trl.output_dir = out
    return TreeTrainer(model, args, tokenizer, [Example([pair]) for pair in pairs], config.sharing, Ranks())


@torch.no_grad()
def _margin(model: PeftModel, pair: Datum) -> float:
    """By how much the chosen side's log-probability leads, by plain attention."""
    (prediction,) = Forward(model.eval(), model.device).walk(PaddedPacker(0, 0).split([pair], ranks=1)[0])
    chosen, rejected = prediction.row_log_probs().tolist()
    return round(chosen - rejected, 3)


def run_arm(pairs: list[Datum], stock_batch: int | None) -> Json:
    """Both times include the reference. Ours also includes the check before training."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = load_model(MODEL, "cpu", torch.float32)
    before = _margin(model, pairs[0])  # This also pages the weights in.
    with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
        started = time.perf_counter()
        if stock_batch:
            trainer = _stock(model, tokenizer, pairs, stock_batch, out)
            started = time.perf_counter()
        else:
            trainer = _ours(model, tokenizer, pairs, out)
        trainer.train()
        result = {"seconds": round(time.perf_counter() - started, 1), "megabytes": round(peak_megabytes())}
    result |= {"margin_before": before, "margin_after": _margin(model, pairs[0])}
    if isinstance(trainer, TreeTrainer):
        result |= {"computed_tokens": trainer.spent["computed_tokens"], **trainer.facts()}
    print(stock_batch, result, file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=Path("data/helpdesk/train.jsonl"))
    parser.add_argument("--pairs", type=int, default=16, help="in the one update; an even number")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    pairs = load_pairs(arguments.traces, arguments.pairs, AutoTokenizer.from_pretrained(MODEL))
    ours = isolated(run_arm, pairs, None)
    trials = {batch: isolated(run_arm, pairs[:_TRIAL_PAIRS], batch) for batch in _STOCK_BATCHES}
    best = min(trials, key=lambda batch: trials[batch]["seconds"])
    stock = isolated(run_arm, pairs, best)
    results = {
        "model": MODEL,
        "pairs": len(pairs),
        "row_tokens": sum(len(pair.ids) + len(pair.rejected.ids) for pair in pairs),
        "stock_trials_by_batch": trials,
        "stock": stock | {"batch": best},
        "tooltune": ours,
        "speed_up": round(stock["seconds"] / ours["seconds"], 2),
        "memory_ratio": round(ours["megabytes"] / stock["megabytes"], 2),
    }
    report(results, arguments.output)


if __name__ == "__main__":
    main()
