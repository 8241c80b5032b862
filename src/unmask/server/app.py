"""The routes."""

import asyncio
import json
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.server.abilities import abilities
from unmask.server.batching import Batcher, QueueFull
from unmask.server.bodies import FillBody, GenerateBody, NativeBody, RewriteBody, count_prompt_tokens
from unmask.server.errors import FieldError
from unmask.server.guard import Guard
from unmask.server.jobs import Event, Job
from unmask.server.json_parsing import NOT_AN_OBJECT, InvalidJsonError, StrictJsonRoute
from unmask.server.metrics import Measured, Metrics
from unmask.server.names import PathRedactor, get_public_name
from unmask.server.openai_bodies import ChatBody, CompletionBody
from unmask.server.replies import Reply, as_json, build_reply, error_body, refusal

log = logging.getLogger(__name__)

AnyBody = CompletionBody | ChatBody | NativeBody

IGNORED_FIELDS_HEADER = "Unmask-Ignored-Fields"
PAGES = {
    "/": ("index.html", "html"),
    "/playground.css": ("style.css", "css"),
    "/playground.js": ("page.js", "javascript"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _ClientLeft(Exception):
    pass


class _Service:
    def __init__(self, model: Model, location: str | os.PathLike[str], classifier: str | None, queue: int) -> None:
        self.model = model
        self.name = get_public_name(location)
        self.classifier = classifier
        self.redactor = PathRedactor([location, classifier, model.recipe.pretrained, model.recipe.text.tokenizer])
        self.metrics = Metrics()
        self.batcher = Batcher(model, queue, self.metrics.batches.observe)
        self.metrics.waiting.set_function(lambda: len(self.batcher.waiting))
        self.metrics.running.set_function(lambda: len(self.batcher.running))

    async def answer(self, body: AnyBody, request: Request) -> Response:
        try:
            job = body.build_job(self.model, self.classifier)
            reply = build_reply(body, job, self.name, count_prompt_tokens(job, self.model))
        except UnmaskError as error:
            return refusal(*self._describe_error(error, body))
        headers = {IGNORED_FIELDS_HEADER: ", ".join(job.ignored_fields)} if job.ignored_fields else {}
        events = self._events(job, request)
        # The status waits for the first event, so that a stream too is refused with one.
        first = await anext(events)
        if isinstance(first, Exception):
            await anext(events, None)
            return refusal(*self._describe_error(first, body))
        if isinstance(first, list) and not body.stream:
            await anext(events, None)
            return as_json(reply.whole(first), headers=headers)
        lines = self._lines(body, reply, first, events)
        return StreamingResponse(lines, media_type="text/event-stream", headers=headers | {"Cache-Control": "no-store"})

    def _describe_error(self, error: Exception, body: AnyBody) -> tuple[int, str, str | None]:
        """Return the status, the message for the client, and the field at fault if it is known."""
        if isinstance(error, _ClientLeft):
            return 499, "The client left.", None
        if not isinstance(error, UnmaskError):
            return 500, "The server failed. Its log says why.", None
        message = self.redactor.redact(str(error))
        if message != str(error):
            log.warning("A request failed: %s", error)
            return 400, message, None
        error = body.attribute_error(error)
        return 400, str(error), error.field if isinstance(error, FieldError) else None

    async def _events(self, job: Job, request: Request) -> AsyncIterator[Event]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        job.post = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)

        async def notice_leaving() -> None:
            await request.receive()  # after the body, the only message is that the client has gone
            leave()
            events.put_nowait(_ClientLeft())

        def leave() -> None:
            self.metrics.abandoned.inc(not job.is_over)
            self.batcher.abandon(job)

        self.batcher.submit(job)
        watcher = asyncio.create_task(notice_leaving())
        try:
            while not isinstance(event := await events.get(), list | Exception):
                yield event
            self.metrics.tokens.inc(sum(choice.tokens for choice in event) if isinstance(event, list) else 0)
            yield event
        finally:
            watcher.cancel()
            leave()

    async def _lines(
        self, body: AnyBody, reply: Reply, first: Event, events: AsyncIterator[Event]
    ) -> AsyncIterator[str]:
        event: Event | None = first
        while event is not None:
            if isinstance(event, Exception):
                chunks = [error_body(*self._describe_error(event, body))]
            else:
                chunks = list(reply.chunks(event))
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
            event = await anext(events, None)
        yield "data: [DONE]\n\n"


def create_app(
    model: Model,
    name: str | os.PathLike[str] = "unmask",
    *,
    api_key: str | None = None,
    classifier: str | None = None,
    queue: int = 256,
) -> FastAPI:
    """Build the ASGI application.

    Args:
        name: The model's directory or hub id. Of a path, here or in `classifier`, clients see only the last component.
        api_key: Without one, only requests to localhost are answered.
    """
    service = _Service(model, name, classifier, queue)
    listing = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "unmask"}
    listing["unmask"] = abilities(model, service.name, classifier)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.batcher.start()
        yield
        service.batcher.close()

    # The pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="unmask", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.router.route_class = StrictJsonRoute
    app.add_middleware(Guard, api_key=api_key)
    app.add_middleware(Measured, metrics=service.metrics)
    _add_refusals(app)
    for path, (file, kind) in PAGES.items():
        page = Response(files(__package__).joinpath("playground", file).read_bytes(), 200, PAGE_HEADERS, f"text/{kind}")
        app.router.add_route(path, page, ["GET"], include_in_schema=False)  # type: ignore[arg-type]

    @app.get("/health")
    async def health() -> Response:
        return as_json({"status": "ok"}) if service.batcher.is_alive else refusal(503, "The model has stopped.")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [listing]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return as_json(listing) if name == service.name else refusal(404, f"The model here is '{service.name}'.")

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await service.answer(body, request)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Response:
        return await service.answer(body, request)

    @app.post("/v1/generate")
    async def generate(body: GenerateBody, request: Request) -> Response:
        return await service.answer(body, request)

    @app.post("/v1/fill")
    async def fill(body: FillBody, request: Request) -> Response:
        return await service.answer(body, request)

    @app.post("/v1/rewrite")
    async def rewrite(body: RewriteBody, request: Request) -> Response:
        return await service.answer(body, request)

    return app


def _add_refusals(app: FastAPI) -> None:
    @app.exception_handler(QueueFull)
    async def busy(_: Request, error: QueueFull) -> Response:
        return refusal(429, "The queue is full. Try again shortly.")

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail, error.field if isinstance(error, InvalidJsonError) else None)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        details = error.errors()[0]
        path = details["loc"][1:]  # The first element is "body".
        if not path:
            return refusal(400, NOT_AN_OBJECT)
        field_error = FieldError(path, details["msg"].removeprefix("Value error, "))
        return refusal(400, str(field_error), field_error.field)
