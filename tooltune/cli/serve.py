"""`serve`."""

import argparse
import logging
import os
import socket
from pathlib import Path

from tooltune.config import ModelConfig, TargetConfig
from tooltune.errors import UsageError, require_extra
from tooltune.generation import adapters
from tooltune.trace import NO_TOOL_FITS

log = logging.getLogger(__name__)


def serve(arguments: argparse.Namespace) -> None:
    require_extra("serve", "fastapi", "uvicorn")
    subject = adapters.find(arguments.run, ModelConfig(trust_remote_code=arguments.trust_remote_code), TargetConfig())
    host, key = arguments.host, arguments.api_key or os.environ.get("TOOLTUNE_API_KEY")
    try:  # Before the model loads, so that a port in use is reported at once.
        listener = socket.create_server(
            (host, arguments.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}:{arguments.port} ({error}). Pass another --port.") from error
    if not key and not (host.startswith("127.") or host in ("localhost", "::1")):
        log.warning("Anyone who can reach %s can use this model. Set TOOLTUNE_API_KEY.", host)
    import uvicorn

    from tooltune.generation.models import load
    from tooltune.generation.worker import Worker
    from tooltune.shipping.server import Settings, create_app

    name = Path(arguments.run).resolve().name if Path(arguments.run).exists() else arguments.run
    settings = Settings(
        name, key, arguments.max_queue, arguments.max_request_bytes, arguments.no_tool_reply or NO_TOOL_FITS
    )
    with listener:
        app = create_app(Worker(load(subject)), settings)
        print(
            f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1",
            flush=True,
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
