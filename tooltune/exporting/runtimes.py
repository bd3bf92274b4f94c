"""Runs llama.cpp's server and Ollama on an export: on loopback, offline, and with a home of their own."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import joblib
import psutil
import torch

from tooltune.exporting import gguf
from tooltune.exporting.ollama import modelfile
from tooltune.trace import Json

MODEL = "tooltune-export"
_START_SECONDS = 300
_REPLY_SECONDS = 900


class RuntimeFailure(Exception):
    """The runtime did not start, or refused a request. The message is the runtime's own."""


class Runtime(ABC):
    """A running server with OpenAI's interface at `url`."""

    name: str

    def __init__(self, port: int) -> None:
        self._root = f"http://127.0.0.1:{port}"
        self.url = f"{self._root}/v1"
        # Further fields of every chat request.
        self.request_fields: Json = {}

    @staticmethod
    @abstractmethod
    def program() -> Path | None:
        """None if it is not installed."""

    @abstractmethod
    def prompt(self, request: Json) -> str:
        """The text that it renders for a chat request, less a first token that it adds by itself."""

    @abstractmethod
    def tokenises_as(self, request: Json, ids: list[int]) -> bool:
        """Whether the model is given these tokens for the request, as far as the runtime lets that be seen."""

    def chat(self, request: Json) -> Json:
        """A chat completion."""
        return self.post("/v1/chat/completions", {"model": MODEL, **self.request_fields, **request})

    def post(self, path: str, body: Json, timeout: float = _REPLY_SECONDS) -> Json:
        try:
            response = httpx.post(self._root + path, json=body, timeout=timeout, trust_env=False)
        except httpx.HTTPError as error:
            raise RuntimeFailure(f"it stopped answering ({error})") from error
        if response.is_error:
            raise RuntimeFailure(" ".join(response.text.split())[:300])
        return response.json()

    def answers(self, path: str) -> bool:
        try:
            return httpx.get(self._root + path, trust_env=False).is_success
        except httpx.HTTPError:
            return False


class LlamaCpp(Runtime):
    name = "llama.cpp"

    @staticmethod
    def program() -> Path | None:
        return gguf.llama_program("llama-server")

    def prompt(self, request: Json) -> str:
        return self.post("/apply-template", request)["prompt"]

    def tokenises_as(self, request: Json, ids: list[int]) -> bool:
        return self.post("/tokenize", {"content": self.prompt(request), "add_special": True})["tokens"] == ids


class Ollama(Runtime):
    name = "Ollama"

    @staticmethod
    def program() -> Path | None:
        found = shutil.which("ollama")
        return Path(found) if found else None

    def prompt(self, request: Json) -> str:
        shown = self.chat({**request, "_debug_render_only": True}).get("_debug_info")
        if not shown:
            raise RuntimeFailure("this release does not show its prompts")
        return shown["rendered_template"]

    def tokenises_as(self, request: Json, ids: list[int]) -> bool:
        # It shows no tokens, only their number.
        return self.chat({**request, "max_tokens": 1})["usage"]["prompt_tokens"] == len(ids)


@contextmanager
def llama_cpp(folder: Path, context: int, *options: str) -> Iterator[LlamaCpp]:
    """`llama-server` with the folder's GGUF."""
    port = _free_port()
    runtime = LlamaCpp(port)
    model = ["--model", str((folder / gguf.FILE).absolute()), "--jinja", "--ctx-size", str(context), "--parallel", "1"]
    model += ["--threads", str(_threads())]
    command = [str(runtime.program()), *model, "--host", "127.0.0.1", "--port", str(port), "--offline", *options]
    with _home(folder) as home, _running(command, _environment(home), runtime, "/health"):
        yield runtime


@contextmanager
def ollama(folder: Path, context: int) -> Iterator[Ollama]:
    """Ollama with the model that the folder's Modelfile describes. That file sets the context."""
    port = _free_port()
    runtime = Ollama(port)
    program = str(runtime.program())
    with _home(folder) as home:
        environment = _environment(home) | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with _running([program, "serve"], environment, runtime, "/api/version"):
            command = [program, "create", MODEL, "-f", str(_with_threads(folder, home))]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise RuntimeFailure(_complaint(done.stderr))
            runtime.post("/api/generate", {"model": MODEL}, _START_SECONDS)  # With no prompt, this only loads it.
            yield runtime


def _threads() -> int:
    """Both runtimes count the machine's cores, and crawl if a container or the user has given this process fewer."""
    return min(torch.get_num_threads(), joblib.cpu_count())


def _with_threads(folder: Path, home: Path) -> Path:
    """A copy of the Modelfile, which is the only place where Ollama takes a number of threads for every request."""
    (home / gguf.FILE).symlink_to((folder / gguf.FILE).absolute())
    text = (folder / modelfile.FILE).read_text(encoding="utf-8")
    (home / modelfile.FILE).write_text(f"{text}PARAMETER num_thread {_threads()}\n", encoding="utf-8")
    return home / modelfile.FILE


@contextmanager
def _home(folder: Path) -> Iterator[Path]:
    # Ollama copies the model into its home, and the export's disk is known to have had room for one copy.
    with tempfile.TemporaryDirectory(prefix=".runtime-", dir=folder.absolute().parent) as home:
        yield Path(home)


def _environment(home: Path) -> dict[str, str]:
    """The user's, less the settings with which the runtimes would use another address, store or template."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OLLAMA_", "LLAMA_", "XDG_"))}
    return kept | {"HOME": str(home), "USERPROFILE": str(home), "TMPDIR": str(home)}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command: list[str], environment: Mapping[str, str], runtime: Runtime, ready: str) -> Iterator[None]:
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not runtime.answers(ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeFailure(_complaint(log.read()))
                time.sleep(0.1)
            yield
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ollama runs the model in a process of its own, which must go too."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.wait()


def _complaint(log: str) -> str:
    """The first line that reports an error, or else the last."""
    lines = log.strip().splitlines() or ["it said nothing"]
    return next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), lines[-1]).strip()[:300]
