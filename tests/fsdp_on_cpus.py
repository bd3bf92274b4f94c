"""The command line with real FSDP2 over gloo. Left to itself, accelerate runs FSDP on CPUs as DDP."""

import os
import sys

from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor

from tooltune.cli.main import main
from tooltune.inference import cuda
from tooltune.training.prefix_tree import forward
from tooltune.training.trainer import TreeTrainer

set_up = AcceleratorState.__init__
train = TreeTrainer.train


def set_up_with_fsdp(self, *arguments, **options):
    set_up(self, *arguments, **options)
    if self.distributed_type != DistributedType.FSDP:
        self.distributed_type = DistributedType.FSDP
        self.fsdp_plugin = FullyShardedDataParallelPlugin()


def train_and_show_the_shards(self, **options):
    result = train(self, **options)
    weights = list(self.model.parameters())
    held = sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in weights)
    print(f"Holds {held / sum(weight.numel() for weight in weights):.0%} of the weights.", flush=True)
    return result


def switch_on():
    os.environ.update({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"})
    os.environ.update({"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_RESHARD_AFTER_FORWARD": "true"})
    os.environ.setdefault("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")
    AcceleratorState.__init__ = set_up_with_fsdp
    cuda._has_gpu = lambda: True
    TreeTrainer.train = train_and_show_the_shards
    forward._CHUNK_VALUES["cpu"] = 2**13  # Nine labels at a time.


if __name__ == "__main__":
    switch_on()
    sys.exit(main())
