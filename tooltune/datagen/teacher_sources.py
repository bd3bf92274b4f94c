"""Where the teacher runs: in this process, or at an endpoint."""

import threading
import time
from dataclasses import replace
from pathlib import Path

from tooltune.config import EndpointConfig, ModelConfig, TargetConfig
from tooltune.errors import UsageError
from tooltune.formats.base import EDITION
from tooltune.inference import adapters
from tooltune.inference.endpoint import EndpointPolicy
from tooltune.inference.request import PolicySource
from tooltune.trace import Json

# A server on a CPU may keep a request waiting behind the others.
_TIMEOUT = 600.0
# The client waits longer before each, or as long as the server asks.
_RETRIES = 6


def local(name: str, dtype: str, trust_remote_code: bool, batch_size: int, may_think: bool) -> PolicySource:
    from tooltune.inference.local import LocalSource  # An endpoint needs no torch.

    model = ModelConfig(name, dtype=dtype, trust_remote_code=trust_remote_code)
    target = TargetConfig("auto")
    spec = adapters.find(name, model, target) if Path(name).is_dir() else adapters.ModelSpec(model, target)
    if not (may_think or spec.card):  # With no room for a thought, it would be cut off in one.
        spec = replace(spec, model=replace(spec.model, thinking=False))
    return LocalSource(spec, batch_size)


def at_endpoint(
    name: str, url: str, key_variable: str, concurrency: int, per_minute: int | None, options: Json
) -> PolicySource:
    if not url.startswith(("http://", "https://")) or set(url) & set("@?"):
        raise UsageError("--endpoint must start with http(s)://, and hold no password or query.")
    if not key_variable.isidentifier():
        raise UsageError("--api-key-env names a variable. It is not the key.")
    config = EndpointConfig(url, name, key_variable, True, concurrency, _TIMEOUT, _RETRIES, options)
    return _PacedEndpoint(config, name, 60 / per_minute if per_minute else 0)


class _PacedEndpoint(EndpointPolicy):
    """Leaves `pause` seconds between the starts of two requests."""

    url_setting = "--endpoint"
    model_setting = "--teacher"

    def __init__(self, config: EndpointConfig, name: str, pause: float) -> None:
        super().__init__(config, TargetConfig("native"), name, EDITION)
        self._pause = pause
        self._next_start = 0.0
        self._turn = threading.Lock()

    def _before_request(self) -> None:
        with self._turn:
            time.sleep(max(0, self._next_start - time.monotonic()))
            self._next_start = time.monotonic() + self._pause
