"""tooltune against stock SFTTrainer: the same model, LoRA, token ids, labels, threads and updates."""

import argparse
import gc
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
from peft import PeftModel
from trl import SFTTrainer

from benchmarks import stock_trl
from benchmarks.common import isolated, peak_megabytes, report
from benchmarks.peers import PEERS, run_peer
from benchmarks.workloads import Data, Workload, load_data, load_model
from tooltune.config import Config, SharingConfig
from tooltune.ranks import Ranks
from tooltune.trace import Json
from tooltune.training.args import trainer_args
from tooltune.training.data.batching import Updates
from tooltune.training.data.datum import Datum
from tooltune.training.prefix_tree.micro_batches import TreePacker
from tooltune.training.trainer import TreeTrainer

_BOTH = ("step rows", "conversations")
_LARGE = "qwen2.5-1.5b"
_BANKING = Workload("own-tools/banking/train.jsonl", traces=16, per_update=16, tools="own-tools/banking/tools.json")
WORKLOADS = {
    "cpu": {
        "banking": _BANKING,
        "helpdesk": Workload("helpdesk/train.jsonl", traces=16, per_update=16, also_unshared=True),
        "toolbench": Workload("toolbench/rows.json", traces=13, per_update=13),  # The examples have no more.
        "xlam": Workload("xlam/xlam.jsonl", traces=16, per_update=16),
        "lfm2": replace(_BANKING, model="lfm2"),
        "qwen3.5": replace(_BANKING, model="qwen3.5"),
    },
    "cuda": {
        "toolbench": Workload("toolbench/rows.json", traces=13, per_update=13, epochs=4, model=_LARGE, given_as=_BOTH),
        "fixed_tools": Workload("fixed tools", traces=192, per_update=64, model=_LARGE, also_unshared=True),
        "xlam": Workload("xlam/xlam.jsonl", traces=512, per_update=64, model=_LARGE),
    },
}
OURS, SHARING_OFF = "tooltune", "tooltune, sharing off"
_SHARED_SETTINGS = {"learning_rate": 4e-4, "lr_scheduler_type": "constant", "warmup_steps": 0, "save_strategy": "no"}


@dataclass(frozen=True)
class Arm:
    """`setting` is one of TRL's, or one of ours, which take no `given_as`."""

    setting: str
    given_as: str | None = None

    def __str__(self) -> str:
        return f"TRL, {self.given_as}, {self.setting}" if self.given_as else self.setting


def _rows_by_update(workload: Workload, data: Data, given_as: str) -> list[list[Datum]]:
    """tooltune's first epoch, as TRL's rows."""
    rows = data.step_rows if given_as == "step rows" else [trace.datums for trace in data.dataset]
    order = Updates(data.dataset, workload.per_update, seed=0, packer=TreePacker(0)).order()
    return [[row for trace in update for row in rows[trace]] for update in order]


def _trainer(arm: Arm, workload: Workload, data: Data, model: PeftModel, folder: str) -> SFTTrainer:
    common = _SHARED_SETTINGS | {
        "use_cpu": model.device.type == "cpu",
        "bf16": model.dtype == torch.bfloat16,
        "num_train_epochs": workload.epochs,
        "disable_tqdm": True,
    }
    if arm.given_as:
        updates = _rows_by_update(workload, data, arm.given_as)
        return stock_trl.trainer(model, data.tokenizer, updates, arm.setting, common | {"output_dir": folder})
    config = Config()
    config.trainer |= common | {"per_device_train_batch_size": workload.per_update}
    args = trainer_args(config)
    args.trl.output_dir = folder
    return TreeTrainer(model, args, data.tokenizer, data.dataset, SharingConfig(enabled=arm.setting == OURS), Ranks())


@torch.no_grad()
def _loss_on(model: PeftModel, tokens: Datum) -> float:
    """By the plain model, the same way for every arm."""
    model.config._attn_implementation = "sdpa"
    ids = torch.from_numpy(tokens.ids[None]).to(model.device, torch.long)
    labelled = torch.from_numpy(tokens.labelled).to(model.device)
    return round(model.eval()(input_ids=ids, labels=ids.masked_fill(~labelled, -100)).loss.item(), 4)


def run_arm(arm: Arm, workload: Workload, data: Data, device: str, dtype: torch.dtype) -> Json:
    """tooltune's time includes its check before training. TRL's leaves out its preparing of the data."""
    gc.collect()
    model = load_model(workload.model, device, dtype)
    first_trace = data.dataset[0].datums[0]
    loss_before = _loss_on(model, first_trace)  # This also pages the weights in.
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        started = time.perf_counter()
        trainer = _trainer(arm, workload, data, model, folder)
        if arm.given_as:
            started = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - started
    megabytes = torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else peak_megabytes()
    result = {"seconds": round(seconds, 2), "megabytes": round(megabytes), "updates": trainer.state.global_step}
    result |= {"loss_before": loss_before, "loss_after": _loss_on(model, first_trace)}
    if isinstance(trainer, TreeTrainer):
        result |= trainer.facts() | {"computed_tokens": trainer.spent["computed_tokens"]}
    return result


def _ratio(over: list[Json], under: list[Json], key: str) -> float:
    return round(median(one[key] / two[key] for one, two in zip(over, under, strict=True)), 2)


def compare(
    workload: Workload, folder: Path, device: str, dtype: torch.dtype, repeats: int, peers: Json | None = None
) -> Json:
    """Runs the arms in turn, `repeats` times. TRL's baseline is its fastest setting. `peers` names environments."""
    data = load_data(workload, folder)
    rows = {given_as: sum(_rows_by_update(workload, data, given_as), []) for given_as in workload.given_as}
    stock = [
        Arm(setting, given_as)
        for given_as in workload.given_as
        for setting in stock_trl.settings_for(rows[given_as], device)
    ]
    unshared = [Arm(SHARING_OFF)] if workload.also_unshared else []
    runs: dict[Arm, list[Json]] = {arm: [] for arm in [*stock, *unshared, Arm(OURS)]}
    for _ in range(repeats):
        for arm, results in runs.items():
            work = (arm, workload, data, device, dtype)
            # A CPU's peak memory can be read only for a whole process.
            results.append(run_arm(*work) if device == "cuda" else isolated(run_arm, *work))
            print(arm, results[-1], file=sys.stderr, flush=True)
    ours = runs[Arm(OURS)]
    against = {}
    for given_as in workload.given_as:
        candidates = [arm for arm in stock if arm.given_as == given_as]
        best = min(candidates, key=lambda arm: median(run["seconds"] for run in runs[arm]))
        against[given_as] = {
            "baseline": best.setting,
            "baseline_tokens": workload.epochs * sum(len(row.ids) for row in rows[given_as]),
            "speed_up": _ratio(runs[best], ours, "seconds"),
            "memory_ratio": _ratio(ours, runs[best], "megabytes"),
        }
        if Arm(SHARING_OFF) in runs:
            against[given_as]["speed_up_with_sharing_off"] = _ratio(runs[best], runs[Arm(SHARING_OFF)], "seconds")
    for name, environment in (peers or {}).items():
        found = [run_peer(name, environment, workload, data, _SHARED_SETTINGS) for _ in range(repeats)]
        against[name] = {"speed_up": _ratio(found, ours, "seconds"), "memory_ratio": _ratio(ours, found, "megabytes")}
        runs[Arm(name)] = found
    return {"model": workload.model, "against": against, "runs": {str(arm): each for arm, each in runs.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds helpdesk/, toolbench/ and xlam/")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS["cpu"] | WORKLOADS["cuda"])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--bf16", action="store_true", help="both sides in bf16, for a CPU with such instructions")
    for name in PEERS:
        parser.add_argument(f"--{name}", dest=name, type=Path, help="a virtual environment that has it, for helpdesk")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    dtype = torch.bfloat16 if arguments.bf16 or arguments.device == "cuda" else torch.float32
    peers = {name: path.absolute() for name in PEERS if (path := getattr(arguments, name))}
    results: Json = {"device": arguments.device, "dtype": str(dtype)}
    for name, workload in WORKLOADS[arguments.device].items():
        if name in (arguments.only or [name]):
            others = peers if name == "helpdesk" else None
            results[name] = compare(workload, arguments.data, arguments.device, dtype, arguments.repeats, others)
            report(results, arguments.output)  # After each, since all take half an hour.


if __name__ == "__main__":
    main()
