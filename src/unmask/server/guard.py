"""What every request passes first: who may ask, and how large a body may be."""

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unmask.server.hosts import names_loopback
from unmask.server.limits import MAX_BODY_BYTES
from unmask.server.replies import refusal

OPEN_PATHS = ("/", "/playground.css", "/playground.js", "/health")
TOO_LARGE = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes."


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self.app, self.api_key = app, api_key

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if self.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_known = scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self.api_key.encode())
            if not is_known and scope["path"] not in OPEN_PATHS:
                return refusal(401, "The API key is missing or wrong. Send it as: Authorization: Bearer KEY")
        # Without a key, a page from elsewhere could reach loopback through the user's browser.
        elif not names_loopback(host) or (origin and origin.partition("://")[2] != host):
            return refusal(403, "Without an API key, this server answers only at localhost, and no other site's page.")
        try:
            content_length = int(headers.get("content-length", 0))
        except ValueError:
            return refusal(400, "The Content-Length header is not a valid integer.")
        if content_length > MAX_BODY_BYTES:
            return refusal(413, TOO_LARGE)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, TOO_LARGE)
            return message

        refused = self._refusal(scope) if scope["type"] == "http" else None
        await (refused or self.app)(scope, counted, send)
