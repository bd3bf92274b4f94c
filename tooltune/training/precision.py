"""What `model.dtype=auto` means for a training run on a CPU."""

from dataclasses import replace

from tooltune.config import AUTO, Config, ModelConfig
from tooltune.inference.cpu import bf16_is_faster
from tooltune.inference.pretrained import load_config
from tooltune.store.runs import Run, is_run
from tooltune.training.args import device_for

# The gain lies in the matrix products, which are a smaller share of a narrower model's work.
_NARROWEST = 768


def for_training(model: ModelConfig, config: Config) -> ModelConfig:
    """In bf16 where that is faster. A run that began in fp32 goes on in it."""
    is_open = model.dtype == AUTO and not model.bits and not config.trainer.keys() & {"bf16", "fp16"}
    if not (is_open and device_for(config.trainer).type == "cpu" and bf16_is_faster()):
        return model
    if config.resume and is_run(config.resume):
        suits = Run.open(config.resume).record.dtype == "bfloat16"
    else:
        suits = load_config(model).get_text_config().hidden_size >= _NARROWEST
    return replace(model, dtype="bfloat16") if suits else model
