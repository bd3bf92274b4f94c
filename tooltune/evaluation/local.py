"""Opens a local model for the evaluator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tooltune.config import EvalConfig
from tooltune.evaluation.engine import Opener
from tooltune.generation.inference import for_inference
from tooltune.generation.local import LocalPolicy
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Policy


def opener(
    load: Callable[[], LoadedModel], config: EvalConfig, make: Callable[[LoadedModel], Policy] | None = None
) -> Opener:
    @contextmanager
    def open_model() -> Iterator[Policy]:
        loaded = load()
        with for_inference(loaded.model):
            yield make(loaded) if make else LocalPolicy(loaded, config.batch_size)

    return open_model
