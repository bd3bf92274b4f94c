"""Runs the pinned copy of llama.cpp's converter: `python -P run_converter.py CONVERTER ARGUMENTS...`.

That copy joins pairs of Qwen3.5's tensors, which llama.cpp b9222 and Ollama 0.24 then cannot find. It has no option
to leave them apart, as earlier copies did.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    del sys.argv[0]
    source = Path(sys.argv[0]).parent
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for converter in vars(import_module("conversion.qwen")).values():
        if isinstance(converter, type) and hasattr(converter, "_SHARED_INPUT_MERGES"):
            converter._SHARED_INPUT_MERGES = ()
    runpy.run_path(sys.argv[0], run_name="__main__")
