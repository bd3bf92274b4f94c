"""A teacher or a judge, from the name that the user gave it: in this process, or at an endpoint."""

import threading
import time
from dataclasses import replace
from pathlib import Path

from tooltune.config import EndpointConfig, ModelConfig, TargetConfig
from tooltune.formats.base import EDITION
from tooltune.inference import adapters
from tooltune.inference.endpoint import EndpointPolicy
from tooltune.inference.request import PolicySource

# A server on a CPU may keep a request waiting behind the others.
_TIMEOUT = 600.0
# The client waits longer before each, or as long as the server asks.
_RETRIES = 6


def local(model: ModelConfig, batch_size: int | None, may_think: bool) -> PolicySource:
    from tooltune.inference.local import LocalSource  # An endpoint needs no torch.

    target = TargetConfig("auto")
    is_folder = Path(model.name).is_dir()
    spec = adapters.find(model.name, model, target) if is_folder else adapters.ModelSpec(model, target)
    if not (may_think or spec.card):  # With no room for a thought, it would be cut off in one.
        spec = replace(spec, model=replace(spec.model, thinking=False))
    return LocalSource(spec, batch_size)


class Hosted(EndpointPolicy):
    """`settings` are the names under which the user gave its address and its model."""

    def __init__(self, config: EndpointConfig, settings: tuple[str, str], per_minute: int | None = None) -> None:
        patient = replace(config, native_tools=True, timeout=_TIMEOUT, retries=_RETRIES)
        super().__init__(patient, TargetConfig("native"), str(config.model), EDITION)
        self.url_setting, self.model_setting = settings
        self._pause = 60 / per_minute if per_minute else 0
        self._next_start = 0.0
        self._turn = threading.Lock()

    def _before_request(self) -> None:
        with self._turn:
            time.sleep(max(0, self._next_start - time.monotonic()))
            self._next_start = time.monotonic() + self._pause
