"""Models behind OpenAI's protocol, as an ASGI application. Needs the extra `serve`."""

from importlib.util import find_spec

from hwrt import MissingExtraError

for _module in ("fastapi", "prometheus_client", "uvicorn"):
    if find_spec(_module) is None:
        raise MissingExtraError("serve", _module)

from hwrt.serve.app import application  # noqa: E402

__all__ = ["application"]
