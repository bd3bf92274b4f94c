"""The data and the models that the training benchmark runs on."""

from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.common import MODEL
from tooltune.config import Config
from tooltune.data_prep.pipeline import traces_at
from tooltune.data_prep.synth.catalogue import Variant, entries, sentence
from tooltune.data_prep.synth.scenes import exchange
from tooltune.formats import make_format
from tooltune.formats.frames import format_for
from tooltune.trace import Trace
from tooltune.training.data.datum import Datum, Example, group_of, join_steps
from tooltune.training.data.tokenize import tokenise
from tooltune.utils.files import read_json

# Models with random weights, by name: a real model's shape, with nothing to download.
SHAPES = {
    "qwen2.5-1.5b": {
        "model_type": "qwen2",
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
    },
    # Half of LFM2-350M's layers, at three quarters of its width.
    "lfm2": {
        "model_type": "lfm2",
        "hidden_size": 768,
        "intermediate_size": 4608,
        "num_hidden_layers": 8,
        "layer_types": ["conv", "conv", "full_attention", "conv", "conv", "full_attention", "conv", "full_attention"],
        "num_attention_heads": 12,
        "num_key_value_heads": 6,
        "vocab_size": 65536,
    },
    # A third of Qwen3.5-0.8B's layers, at half of its width and with a quarter of its vocabulary.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 8,
        "layer_types": 2 * ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "vocab_size": 62080,
    },
    # For trying the benchmark itself.
    "tiny": {
        "model_type": "qwen2",
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 8192,
    },
}
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Workload:
    """The first `traces` of a file. `model` may be a key of `SHAPES`."""

    source: str
    traces: int
    per_update: int
    epochs: int = 1
    model: str = MODEL
    tools: str | None = None
    # How stock TRL gets a trace: as a row for each step, as one whole conversation, or both in turn.
    given_as: tuple[str, ...] = ("conversations",)
    # Whether tooltune also runs with sharing off, to show how much of its gain is sharing.
    also_unshared: bool = False


@dataclass(frozen=True)
class Data:
    tokenizer: PreTrainedTokenizerFast
    dataset: list[Example]
    # For each trace, one sequence for each of its steps.
    step_rows: list[list[Datum]]


def load_data(workload: Workload, folder: Path) -> Data:
    if workload.source == "fixed tools":
        traces = _with_fixed_tools(workload.traces)
    else:
        file = folder / workload.source
        records = read_json(file) if file.suffix == ".json" else file  # An offline GPU machine may lack ijson.
        traces = traces_at(records, workload.tools and str(folder / workload.tools))[: workload.traces]
    offline = workload.model in ("qwen2.5-1.5b", "tiny")
    tokenizer = _tokenizer_fitted_to(traces) if offline else AutoTokenizer.from_pretrained(MODEL)
    steps = [list(each.values()) for each in tokenise(traces, format_for(tokenizer, Config().target), tokenizer)]
    dataset = [join_steps(each, group_of(trace)) for each, trace in zip(steps, traces, strict=True)]
    return Data(tokenizer, dataset, [[join_steps([step]).datums[0] for step in each] for each in steps])


def load_model(name: str, device: str, dtype: torch.dtype) -> PeftModel:
    """With tooltune's default LoRA, and the same weights every time."""
    torch.manual_seed(0)
    if name in SHAPES:
        with torch.device(device):
            config = AutoConfig.for_model(**SHAPES[name], tie_word_embeddings=True)
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **Config().lora))


def _with_fixed_tools(queries: int) -> list[Trace]:
    rng = Random(0)
    variants = [Variant(entry, rng) for entry in rng.sample(entries(), 20)]
    traces = []
    for variant in rng.choices(variants, k=queries):
        values = variant.values()
        trace = exchange([], sentence(variant.request(values), rng), [variant.call(values)], rng)
        traces.append(replace(trace, tools=tuple(each.tool for each in variants)))
    return traces


def _tokenizer_fitted_to(traces: list[Trace]) -> PreTrainedTokenizerFast:
    """For a machine that can download none. Both sides get the same ids, so only the lengths depend on it."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4096,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    fmt = make_format("json")
    examples = (fmt.example(trace, trace.targets[-1]) for trace in traces)
    backend.train_from_iterator((example.prompt + example.target for example in examples), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_CHATML)
