"""The defaults that have changed since runs were first stored, so that such a run goes on with its own."""

from collections.abc import Collection
from dataclasses import asdict, replace

from tooltune.config import Config
from tooltune.store.runs import is_run, read_settings
from tooltune.trace import Json

_FORMER: dict[str, Json] = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "target": {"name": "json"},
    "data": {"validation": 0.0, "replay": 0.0},
    "trainer": {"max_length": 4096, "num_train_epochs": 2, "per_device_train_batch_size": 4},
}
# The settings gained this section when those defaults changed.
_LATER_SECTION = "kl"


def with_former_defaults(config: Config, folder: str | None, chosen: Collection[str]) -> Config:
    """For settings that are composed anew to go on in `folder`, as a study's are. The `chosen` keys are kept."""
    if folder is None or not is_run(folder) or _LATER_SECTION in (stored := read_settings(folder)):
        return config
    asked = {f"{key}.name" if key in ("model", "target") else key for key in chosen}
    now = asdict(config)
    defaults = asdict(Config())
    sections: Json = {}
    for section, former in _FORMER.items():
        unset = [key for key in former if now[section].get(key) == defaults[section][key]]
        had = {key: former[key] for key in unset if stored.get(section, {}).get(key, former[key]) == former[key]}
        back = {key: value for key, value in had.items() if f"{section}.{key}" not in asked}
        given = getattr(config, section)
        sections[section] = given | back if isinstance(given, dict) else replace(given, **back)
    return replace(config, **sections)
