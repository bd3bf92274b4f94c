"""`serve`."""

import argparse
import logging
import os
import socket
from pathlib import Path

from tooltune.config import ModelConfig, TargetConfig
from tooltune.errors import UsageError, require_extra
from tooltune.inference import adapters
from tooltune.trace import NO_TOOL_FITS

log = logging.getLogger(__name__)


def serve(arguments: argparse.Namespace) -> None:
    require_extra("serve", "fastapi", "uvicorn")
    spec = adapters.find(arguments.run, ModelConfig(trust_remote_code=arguments.trust_remote_code), TargetConfig())
    host = arguments.host
    key = arguments.api_key or os.environ.get("TOOLTUNE_API_KEY")
    # Before the slow imports and the model, so that a port in use is reported at once.
    with _listen(host, arguments.port) as listener:
        if not key and not (host.startswith("127.") or host in ("localhost", "::1")):
            log.warning("Anyone who can reach %s can use this model. Set TOOLTUNE_API_KEY.", host)
        import uvicorn

        from tooltune.inference.models import load
        from tooltune.inference.worker import Worker
        from tooltune.serving.app import Settings, create_app

        folder = Path(arguments.run)
        settings = Settings(
            name=folder.resolve().name if folder.exists() else arguments.run,
            api_key=key,
            max_queue=arguments.max_queue,
            max_request_bytes=arguments.max_request_bytes,
            no_tool_reply=arguments.no_tool_reply or NO_TOOL_FITS,
        )
        app = create_app(Worker(load(spec)), settings)
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {settings.name} at http://{address}:{listener.getsockname()[1]}/v1", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error}). Pass another --port.") from error
