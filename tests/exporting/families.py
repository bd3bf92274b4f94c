"""A tiny random model for each preset's family."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

from tests import templates, tiny

# Stand-ins for two templates that TRL does not ship, written from the forms that their makers document.
FUNCTION_GEMMA = (
    "{%- macro value(given) -%}{%- if given is string -%}<escape>{{ given }}<escape>"
    "{%- elif given is mapping -%}{{ '{' }}{%- for key, each in given | dictsort -%}"
    "{{ '' if loop.first else ',' }}{{ key }}:{{ value(each) }}{%- endfor -%}{{ '}' }}"
    "{%- elif given is iterable -%}[{%- for each in given -%}{{ '' if loop.first else ',' }}{{ value(each) }}"
    "{%- endfor -%}]{%- else -%}{{ given | tojson }}{%- endif -%}{%- endmacro -%}"
    "{{ bos_token }}{%- set led = messages[0].role == 'system' -%}{%- set ns = namespace(last='') -%}"
    "{%- if led or tools -%}{{ '<start_of_turn>developer\\n' ~ (messages[0].content | trim if led else '') }}"
    "{%- for tool in tools or [] -%}<start_function_declaration>declaration:{{ tool.function.name }}"
    "{{ value({'description': tool.function.description, 'parameters': tool.function.parameters}) }}"
    "<end_function_declaration>{%- endfor -%}{{ '<end_of_turn>\\n' }}{%- endif -%}"
    "{%- for message in (messages[1:] if led else messages) -%}{%- if message.role == 'tool' -%}"
    "<start_function_response>response:{{ message.name }}{{ value({'value': message.content}) }}<end_function_response>"
    "{%- else -%}{%- if ns.last != 'tool' -%}"
    "{{ '<start_of_turn>' ~ ('model' if message.role == 'assistant' else message.role) ~ '\\n' }}{%- endif -%}"
    "{{ (message.content or '') | trim }}{%- for call in message.tool_calls or [] -%}"
    "<start_function_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}<end_function_call>"
    "{%- endfor -%}{%- if not message.tool_calls -%}{{ '<end_of_turn>\\n' }}"
    "{%- elif loop.last -%}<start_function_response>{%- endif -%}{%- endif -%}"
    "{%- set ns.last = message.role -%}{%- endfor -%}"
    "{%- if add_generation_prompt and ns.last != 'tool' -%}{{ '<start_of_turn>model\\n' }}{%- endif -%}"
)
FUNCTION_GEMMA_TOKENS = [
    "<escape>",
    *(f"<{side}_function_{part}>" for side in ("start", "end") for part in ("declaration", "call", "response")),
]
# Like the first LFM2.5 templates, it lists tools and writes only each message's text.
TEXT_ONLY_LFM = (
    "{{ '<|im_start|>system\nList of tools: ' ~ tools | tojson ~ '<|im_end|>\n' if tools else '' }}" + tiny.CHATML
)
LFM_TOKENS = ["<|tool_call_start|>", "<|tool_call_end|>"]

_GRANITE = tiny.FAMILIES["granitemoehybrid"] | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_GEMMA_3 = {"num_hidden_layers": 6, "sliding_window": 512, "query_pre_attn_scalar": 16}  # Every sixth layer is global.
_LFM = tiny.FAMILIES["lfm2"] | {"block_auto_adjust_ff_dim": False, "block_ff_dim": 128}
_LFM |= {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0}
# By the start of a preset's name: the architecture, its settings, its template and the token that ends a turn.
# A template is Jinja, the name of one that TRL ships, or a model on the Hub whose own is taken.
FAMILIES = {
    "smollm2": ("llama", {}, "smollm2", "<|im_end|>"),
    "smollm3": ("smollm3", {}, "HuggingFaceTB/SmolLM3-3B", "<|im_end|>"),
    "granite-4.0": ("granitemoehybrid", _GRANITE, "ibm-granite/granite-4.0-350m", "<|end_of_text|>"),
    "llama-3.2": ("llama", {}, "llama3_2", "<|eot_id|>"),
    "qwen2.5": ("qwen2", {}, "qwen2_5", "<|im_end|>"),
    "qwen3-": ("qwen3", {}, "qwen3", "<|im_end|>"),
    "qwen3.5": ("qwen3_5", {}, "qwen3_5_nothink", "<|im_end|>"),
    "lfm2.5": ("lfm2", _LFM, "lfm2_2_5_v4", "<|im_end|>"),
    "gemma-3": ("gemma3_text", _GEMMA_3, "gemma3", "<end_of_turn>"),
    "functiongemma": ("gemma3_text", _GEMMA_3, FUNCTION_GEMMA, "<end_of_turn>"),
    "gemma-4": ("gemma4", {}, "gemma4", "<turn|>"),
}


def save(path, family):
    kind, settings, template, end = FAMILIES[family]
    if "{" not in template:
        template = (
            AutoTokenizer.from_pretrained(template).chat_template if "/" in template else templates.source(template)
        )
    tokenizer = _pieces_tokenizer() if kind == "gemma4" else tiny.tokenizer()
    markers = sorted({end, *templates._CONTROL.findall(template)})
    markers += [token for token in FUNCTION_GEMMA_TOKENS if token in template]
    # As in the real vocabularies, the tags of calls and thoughts are tokens that decoding keeps.
    visible = [
        token for token in markers if any(word in token for word in ("think", "<tool", "</tool", "function", "escape"))
    ]
    tokenizer.add_tokens(visible)
    tokenizer.add_tokens([token for token in markers if token not in visible], special_tokens=True)
    tokenizer.chat_template, tokenizer.eos_token = template, end
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    if kind in ("qwen3_5", "gemma4"):
        model = seeing_model(kind, len(tokenizer), **ids)
    else:
        model = tiny.random_model(kind, len(tokenizer), **ids, **settings)
    model.get_output_embeddings().weight.data *= 4  # LoRA cannot sharpen a frozen head.
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    # transformers saves a newer spelling than the releases have, which the converter misreads.
    config = json.loads((path / "config.json").read_text())
    if kind == "granitemoehybrid":
        config["layer_types"] = settings["layer_types"]
    (path / "config.json").write_text(json.dumps(config))
    return path


def seeing_model(kind, vocabulary, **ids):
    """A language model with a vision tower, as Qwen3.5 and Gemma 4 are released."""
    text = tiny._SHAPE | {"vocab_size": vocabulary, "pad_token_id": 0, **ids}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "qwen3_5":
        text |= {"num_hidden_layers": 2, "full_attention_interval": 2, "mtp_num_hidden_layers": 1, "head_dim": 32}
        text |= tiny.FAMILIES["qwen3_5_text"] | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
        text |= {"rope_parameters": rope | {"mrope_interleaved": True}}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    else:
        text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 512, "global_head_dim": 32}
        text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 30.0}
        text |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": vocabulary}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        vision |= {"position_embedding_size": 16}
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=text, vision_config=vision))


def _pieces_tokenizer():
    """Of Gemma's kind: pieces with a mark for spaces, and bytes for whatever they lack."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    words = ["Get a forecast. town days type string object integer parameters description required properties"]
    named = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(special_tokens=list(named.values()), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(words[0].split(), trainer)
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    for piece in ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]:
        vocabulary.setdefault(piece, len(vocabulary))
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(saved)), **named)
