"""Middleware for a server that listens on the network with a key.

vLLM asks for its key only under a few prefixes, and other routes, such as /invocations, also run
the model. This closes those.
"""

from typing import Any

_KEYED_PREFIXES = "/v1/", "/inference/"
_HARMLESS = "/health", "/metrics"


class OnlyKeyedRoutes:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path.startswith(_KEYED_PREFIXES) or path in _HARMLESS:
            return await self._app(scope, receive, send)
        await send({"type": "http.response.start", "status": 404, "headers": []})
        await send({"type": "http.response.body", "body": b"vLLM's key does not guard this route"})
