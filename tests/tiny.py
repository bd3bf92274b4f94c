"""A tiny offline model, and a few synthetic conversations for it to learn."""

import json
import os
import socket
import subprocess
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

from tooltune.data_prep.synth import sets
from tooltune.data_prep.synth.calculator import TOOLS as CALCULATOR
from tooltune.formats import make_format
from tooltune.trace import Call, Tool, Trace, Turn

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
AWKWARD = "a } ] then </tool_call>\nAction: b"


def tool(name, /, required=None, **types):
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in types.items()}
    required = list(types) if required is None else required
    return Tool(
        name,
        f"Does {name}.",
        {"type": "object", "properties": properties} | ({"required": required} if required else {}),
    )


def user(text):
    return Turn("user", text)


def calls(*pairs, thought=""):
    return Turn("assistant", calls=tuple(Call(*pair) for pair in pairs), thought=thought)


def trace(tools, *turns, name="t"):
    return Trace(name, tuple(tools), turns)


WEATHER, NOTE = tool("weather", city="string"), tool("save_note", text="string")
LESSONS = [
    trace(
        CALCULATOR,
        user("What is 2 + 3?"),
        calls(("add", {"a": 2, "b": 3})),
        Turn("tool", "5"),
        Turn("assistant", "It is 5."),
    ),
    trace(
        [WEATHER],
        user("Weather in Łódź 港?"),
        calls(("weather", {"city": "Łódź 港"})),
        Turn("tool", "sun"),
        Turn("assistant", "Sun in Łódź 港."),
    ),
    trace([WEATHER], user("Oslo and Rome?"), calls(("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}))),
    trace([WEATHER], user("Sing a song."), Turn("assistant")),
    trace([NOTE], user("Note this."), calls(("save_note", {"text": AWKWARD}))),
]


def write(path, rows):
    rows = [row.to_json() if isinstance(row, Trace) else row for row in rows]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def metrics(run):
    return json.loads((Path(run) / "metrics.json").read_text())


def weights(run):
    from safetensors.torch import load_file

    return load_file(Path(run) / "adapter/adapter_model.safetensors")


@cache
def _vocabulary():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    examples = [make_format("hybrid").examples(each)[-1] for each in [*sets.traces("traces", 60, 0), *LESSONS[2:]]]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *LLAMA_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([each.prompt + each.target for each in examples], trainer)
    return tokenizer.to_str()


def tokenizer(template=CHATML, eos="<|im_end|>"):
    """`template` is Jinja, None, or the name of a real model's template that TRL ships."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    made = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()), eos_token=eos, pad_token=eos, bos_token=LLAMA_TOKENS[0]
    )
    if template and "{" not in template:
        import trl

        if template.startswith("qwen"):
            made.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
        template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    made.chat_template = template
    return made


# What the families that are not like Llama need beside `random_model`'s shape.
FAMILIES = {
    "mamba": {},
    "bloom": {"n_head": 4, "n_layer": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 32,
        "logits_scaling": 4,
    },
    "phi3": {
        "original_max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
}


_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 4096, "initializer_range": 0.1}


def random_model(kind="llama", vocabulary=64, **options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    options = deepcopy(options)  # A config writes into the mappings that it is given.
    config = AutoConfig.for_model(
        kind, vocab_size=vocabulary, **{"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 2} | _SHAPE | options
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager" if kind == "gemma2" else None)


def save_model(path, template=CHATML, eos="<|im_end|>", **options):
    made = tokenizer(template, eos)
    model = random_model(vocabulary=len(made), eos_token_id=made.eos_token_id, **options)
    model.get_output_embeddings().weight.data *= 3  # LoRA cannot sharpen a frozen head.
    model.save_pretrained(path)
    made.save_pretrained(path)
    return path


def save_multimodal(path, kind):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = _SHAPE | {"vocab_size": len(made := tokenizer()), "eos_token_id": made.eos_token_id, "pad_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "mistral3":
        text |= {"model_type": "ministral3"}
    if kind == "gemma4":
        text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 64, "global_head_dim": 32}
        text |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(made)}
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(path)
    made.save_pretrained(path)
    return path


def train_by_heart(model, data, folder, bits=None, **settings):
    import tooltune

    trainer = {"num_train_epochs": 1, "learning_rate": 5e-3, "per_device_train_batch_size": 10, "save_steps": 1000}
    defaults = {
        "model": {"name": str(model), "bits": bits},
        "target": {"name": "json"},
        "trainer": trainer,
        "eval": {"enabled": False},
        "sharing": {"group": False},
    }
    source = {"path": f"{data}@weight=240", "decontaminate": False, "replay": 0}
    return tooltune.train(**defaults | settings, data=source, output_dir=str(folder))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command(*words, ranks=1):
    launcher = [sys.executable, "-m", "tooltune"]
    if ranks > 1:
        config = Path(__file__).parents[1] / "conf/accelerate/ddp.yaml"
        options = ["--config_file", config, "--num_processes", ranks, "--main_process_port", free_port()]
        launcher = [Path(sys.executable).with_name("accelerate"), "launch", *options, "-m", "tooltune"]
    return [str(word) for word in (*launcher, *words)]


def run(*words, cwd, ranks=1, code=0, **env):
    """Runs a command in real subprocesses."""
    done = subprocess.run(
        command(*words, ranks=ranks), cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == code, done.stderr[-4000:]
    return done
