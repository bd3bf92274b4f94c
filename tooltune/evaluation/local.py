"""Opens a local model for the evaluator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tooltune.config import EvalConfig
from tooltune.evaluation.engine import Opener
from tooltune.generation.inference import for_inference
from tooltune.generation.local import LocalGenerator
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Generator


def opener(
    load: Callable[[], LoadedModel], config: EvalConfig, make: Callable[[LoadedModel], Generator] | None = None
) -> Opener:
    @contextmanager
    def open_model() -> Iterator[Generator]:
        loaded = load()
        with for_inference(loaded.model):
            yield make(loaded) if make else LocalGenerator(loaded, config.max_new_tokens, config.batch_size)

    return open_model
