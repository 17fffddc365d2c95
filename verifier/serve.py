"""`verifier serve`."""

import ipaddress
import signal
import socket
import sys

from verifier.cli import run_command
from verifier.runtime.console import log
from verifier.runtime.errors import UserError
from verifier.serving.config import ServeConfig, api_key


def main(args: list[str] | None = None) -> None:
    run_command("serve", ServeConfig, _serve, args)


def _serve(config: ServeConfig) -> None:
    listener = _bind(config.host, config.port)  # First, so that a busy port shows before the model loads.
    address, port = listener.getsockname()[:2]
    if not (ipaddress.ip_address(address).is_loopback or api_key() or config.allow_unauthenticated):
        listener.close()
        raise UserError(
            f"--host {config.host} is open to other machines: set VERIFIER_API_KEY, or pass --allow-unauthenticated"
        )

    import uvicorn

    from verifier.serving.app import Service, make_app

    service = Service(config)
    # Idle connections outlast clients' own, so that the server never closes one under a request.
    options = uvicorn.Config(make_app(service), log_level="warning", access_log=False, timeout_keep_alive=75)
    listener.listen(options.backlog)
    log.info("Serving %s (weights %s) at http://%s:%d", config.model_path, service.weights, config.host, port)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains, then passes the signal on to this.
    uvicorn.Server(options).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


if __name__ == "__main__":
    main()
