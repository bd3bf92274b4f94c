"""Every setting and its default. Hydra's output is checked into these dataclasses."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from tooltune.errors import UsageError, did_you_mean, first_line

# As a value, it has the setting chosen from the data and the model.
AUTO = "auto"


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


def _one_of(key: str, value: object, *options: object) -> None:
    _check(value in options, f"{key}={value} is not known. Use one of: {', '.join(map(str, options))}.")


def _positive(**values: float | None) -> None:
    for key, value in values.items():
        _check(value is None or value > 0, f"{key.replace('__', '.')}={value} is too small. Give a value above 0.")


def _share_or_auto(key: str, value: object) -> None:
    is_share = type(value) in (int, float) and 0 <= cast(float, value) < 1
    _check(is_share or value == AUTO, f"{key} is a share. Give auto, or 0 or more and less than 1.")


def check_address(url: str | None, url_setting: str, key_variable: str, key_setting: str) -> None:
    """An endpoint's address is saved and shown, so its key may come only from a variable."""
    if url is not None:
        _check(url.startswith(("http://", "https://")), f"{url_setting} must start with http(s)://.")
        mend = f"Put the key in the variable that {key_setting} names."
        _check(not set(url) & set("@?"), f"{url_setting} may hold no password or query. {mend}")
    _check(key_variable.isidentifier(), f"{key_setting} names a variable. It is not the key.")


@dataclass
class ModelConfig:
    name: str = "ibm-granite/granite-4.0-350m"
    revision: str | None = None
    bits: int | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False
    adapter: str | None = None
    hub_kernels: bool = False
    # None leaves it as the model's template has it.
    thinking: bool | None = None

    def __post_init__(self) -> None:
        _one_of("model.bits", self.bits, None, 4, 8)
        _one_of("model.dtype", self.dtype, "auto", "float32", "bfloat16", "float16")


@dataclass
class Filters:
    duplicates: bool = True
    repeated_calls: bool = False
    error_results: bool = False
    ungrounded_numbers: bool = False


@dataclass
class Augment:
    mask: float = 0.0
    no_call: float = 0.0
    distractors: int = 0
    shuffle_tools: bool = False
    off_topic: float = 0.0

    def __post_init__(self) -> None:
        shares = (self.mask, self.no_call, self.off_topic)
        _check(all(0 <= share <= 1 for share in shares), "mask, no_call and off_topic are shares. Give 0 to 1.")
        _check(self.distractors >= 0, "distractors is a count. Give 0 or more.")


@dataclass
class DataConfig:
    path: Any = field(default_factory=lambda: ["synth:toolbench:300", "synth:traces:300"])
    tools: str | None = None
    limit: int | None = None
    strict: bool = False
    keep_retries: bool = False
    redact: bool = True
    decontaminate: bool = True
    # These two are shares or `AUTO`, which is their default in training.
    validation: Any = 0.0
    hold_out_tools: bool = False
    replay: Any = 0.0
    # In SFT, the weight of the token at which a reply becomes a call or words. Every other label has 1.
    decision_weight: Any = AUTO
    filters: Filters = field(default_factory=Filters)
    augment: Augment = field(default_factory=Augment)

    def __post_init__(self) -> None:
        _positive(data__limit=self.limit)
        _share_or_auto("data.validation", self.validation)
        _share_or_auto("data.replay", self.replay)
        is_weight = type(self.decision_weight) in (int, float) and self.decision_weight > 0
        _check(is_weight or self.decision_weight == AUTO, "data.decision_weight must be auto, or a number above 0.")


@dataclass
class TargetConfig:
    name: str = "json"
    trigger: str = "Action:"
    tool_text: str = "written"

    def __post_init__(self) -> None:
        _one_of("target", self.name, "json", "hybrid", "hermes", "native", "auto")
        _one_of("target.tool_text", self.tool_text, "written", "ollama")
        one_line = self.trigger.strip() == self.trigger and len(self.trigger.splitlines()) == 1
        _check(one_line, "target.trigger must be one line of text, with no space at either end.")
        _check(not "Thought:".startswith(self.trigger[:8]), "target.trigger must differ from 'Thought:'.")


@dataclass
class SharingConfig:
    enabled: bool = True
    group: bool = True
    token_budget: int | None = None
    attention: str = "auto"

    def __post_init__(self) -> None:
        _positive(sharing__token_budget=self.token_budget)
        _one_of("sharing.attention", self.attention, "auto", "sdpa", "flex")


@dataclass
class KlConfig:
    """The KL term that holds the model near the one that it started from: on `data.replay=auto`, or on all data."""

    weight: float = 1.0
    top_k: int = 16
    data: str = "replay"
    # The weight of the margin loss on replay, which holds the decision to call or not. 0 turns it off.
    margin_weight: float = 0.01
    # How many directions of general tool use each LoRA layer is kept blind to. 0 turns it off.
    null_space: int = 128
    # Where nine replies in ten are calls, undo the rise in the model's odds of a needless call.
    calibrate: bool = True

    def __post_init__(self) -> None:
        _check(min(self.margin_weight, self.null_space) >= 0, "kl.margin_weight and kl.null_space must be 0 or more.")
        _positive(kl__weight=self.weight, kl__top_k=self.top_k)
        _one_of("kl.data", self.data, "all", "replay")


@dataclass
class EndpointConfig:
    url: str | None = None
    model: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    native_tools: bool = False
    concurrency: int = 8
    timeout: float = 120.0
    retries: int = 3
    # Further fields of each request. None leaves a field out.
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        own = sorted(self.options.keys() & {"model", "messages", "tools", "stream"})
        _check(not own, f"tooltune sets {', '.join(own)} in a request itself. Leave that option out.")
        _positive(eval__endpoint__concurrency=self.concurrency, eval__endpoint__timeout=self.timeout)
        check_address(self.url, "eval.endpoint.url", self.api_key_env, "eval.endpoint.api_key_env")


@dataclass
class EvalConfig:
    enabled: bool = True
    categories: Any = None
    limit: Any = "auto"
    split: str = "test"
    final: bool = True
    bfcl_dir: str | None = None
    path: Any = None
    tasks: Any = None
    tools: str | None = None
    tool_timeout: float = 30.0
    run_tools: bool = False
    isolated: bool = False
    reset: str | None = None
    judge: str | None = None
    judge_url: str | None = None
    judge_key_env: str = "OPENAI_API_KEY"
    user: str = "scripted"
    prompt: str = "tooltune"
    attempts: int = 1
    temperature: float = 0.7
    # None follows `enabled`.
    retention: bool | None = None
    # Items of each BFCL category in the retention check.
    retention_size: int = 16
    guided: Any = "off"
    shots: int = 0
    shots_path: Any = None
    shots_by: str = "fixed"
    max_new_tokens: int = 512
    # None suits the device.
    batch_size: int | None = None
    endpoint: EndpointConfig = field(default_factory=EndpointConfig)

    def __post_init__(self) -> None:
        self.guided = self.guided or "off"  # YAML reads a bare `off` as false.
        _one_of("eval.guided", self.guided, "off", "json", "schema")
        _one_of("eval.split", self.split, "dev", "test", "all")
        _one_of("eval.shots_by", self.shots_by, "fixed", "similarity")
        counted = type(self.limit) is int and self.limit > 0
        _check(counted or self.limit in ("auto", None), "eval.limit must be a count above 0, auto, or null for all.")
        _check(self.shots >= 0, "eval.shots is a count. Give 0 or more.")
        _check(not self.shots or bool(self.shots_path), "eval.shots needs examples. Pass eval.shots_path=FILE.")
        _positive(eval__max_new_tokens=self.max_new_tokens, eval__batch_size=self.batch_size)
        _positive(eval__attempts=self.attempts, eval__temperature=self.temperature)
        _positive(eval__tool_timeout=self.tool_timeout, eval__retention_size=self.retention_size)
        _one_of("eval.user", self.user, "scripted", "simulated")
        _one_of("eval.prompt", self.prompt, "tooltune", "leaderboard")
        for_tasks = self.tools or self.judge or self.attempts > 1
        _check(self.tasks or not for_tasks, "eval.tools, judge and attempts are for tasks. Pass eval.tasks=FILE.")
        for_tools = self.run_tools or self.isolated or self.reset
        _check(bool(self.tools) or not for_tools, "eval.run_tools, isolated and reset need tools. Pass eval.tools.")
        for_judge = self.judge_url or self.user == "simulated"
        _check(bool(self.judge) or not for_judge, "eval.judge_url and eval.user=simulated need eval.judge=MODEL.")
        check_address(self.judge_url, "eval.judge_url", self.judge_key_env, "eval.judge_key_env")


@dataclass
class TrackerConfig:
    name: str = "none"
    project: str = "tooltune"
    entity: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        _one_of("tracker", self.name, "none", "wandb")


@dataclass
class ToolformerConfig:
    """None in the four thresholds means the tool's own default."""

    text: str | None = None
    limit: int | None = None
    tools: list[str] = field(default_factory=lambda: ["calculator"])
    corpus: str | None = None
    markers: list[str] = field(default_factory=lambda: ["[", "->", "]"])
    tau_s: float | None = None
    tau_f: float | None = None
    k: int | None = None
    m: int | None = None
    max_text_tokens: int = 256
    max_call_tokens: int = 24
    top_k: int = 10
    max_calls: int = 1
    problems: str | None = None

    def __post_init__(self) -> None:
        distinct = len({marker.strip() for marker in self.markers} - {""}) == len(self.markers) == 3
        _check(distinct, "toolformer.markers takes three different texts: opener, arrow and closer.")
        _check(bool(self.tools), "toolformer.tools is empty. Name at least one tool.")
        _positive(toolformer__k=self.k, toolformer__m=self.m, toolformer__limit=self.limit)
        _positive(toolformer__top_k=self.top_k, toolformer__max_call_tokens=self.max_call_tokens)


def _lora_defaults() -> dict[str, Any]:
    return {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}


def _trainer_defaults() -> dict[str, Any]:
    return {
        "num_train_epochs": AUTO,
        "learning_rate": 4e-4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.05,
        "per_device_train_batch_size": AUTO,
        "gradient_accumulation_steps": 1,
        "max_length": None,
        "logging_steps": 5,
        "save_steps": 100,
        "save_total_limit": 2,
    }


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=lambda: DataConfig(validation=AUTO, replay=AUTO))
    target: TargetConfig = field(default_factory=lambda: TargetConfig(AUTO))
    lora: dict[str, Any] = field(default_factory=_lora_defaults)
    trainer: dict[str, Any] = field(default_factory=_trainer_defaults)
    sharing: SharingConfig = field(default_factory=SharingConfig)
    kl: KlConfig = field(default_factory=KlConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    method: str = "sft"
    seed: int = 0
    output_dir: str | None = None
    resume: str | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        _check(0 <= self.seed < 2**32, "seed must be from 0 to 4294967295.")
        _one_of("method", self.method, "sft", "dpo")
        adds_traces = self.data.replay not in (0, AUTO) or self.data.augment != Augment()
        _check(self.method == "sft" or not adds_traces, "data.replay and data.augment make no pairs. Leave them out.")


@dataclass
class ToolformerRun(Config):
    """It trains on plain text, so nothing is held out, replayed or sized from traces."""

    model: ModelConfig = field(default_factory=lambda: ModelConfig("HuggingFaceTB/SmolLM2-135M"))
    data: DataConfig = field(default_factory=DataConfig)
    target: TargetConfig = field(default_factory=TargetConfig)
    trainer: dict[str, Any] = field(
        default_factory=lambda: _trainer_defaults() | {"num_train_epochs": 2, "per_device_train_batch_size": 4}
    )
    toolformer: ToolformerConfig = field(default_factory=ToolformerConfig)


@dataclass
class StudyConfig:
    """Arms and scorings map names to the settings that differ. `tooltune.study.plan` checks them."""

    arms: dict[str, Any] = field(default_factory=dict)
    scorings: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)


@dataclass
class StudyRun(Config):
    study: StudyConfig = field(default_factory=StudyConfig)


C = TypeVar("C", bound=Config)


def checked(kind: type[C], settings: Mapping[str, Any]) -> C:
    """Nested settings over the defaults. An unknown key or a value of the wrong type is an error."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    _refuse_unknown(kind(), settings, "")
    try:
        return cast(C, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), dict(settings))))
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {first_line(error)}. Correct that setting.") from error


def _refuse_unknown(defaults: Any, settings: Any, prefix: str) -> None:
    known = [each.name for each in dataclasses.fields(defaults)]
    _check(isinstance(settings, Mapping), f"{prefix[:-1]} is a section. Set one of its keys: {', '.join(known)}.")
    for key, value in settings.items():
        if key not in known:
            hint = did_you_mean(key, known) or f" The keys here are: {', '.join(known)}."
            raise UsageError(f"{prefix}{key} is not a setting.{hint}")
        if dataclasses.is_dataclass(getattr(defaults, key)):
            _refuse_unknown(getattr(defaults, key), value, f"{prefix}{key}.")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
