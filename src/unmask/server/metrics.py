"""Prometheus metrics."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("unmask_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram("unmask_request_seconds", "Time to the last byte.", ["route"], registry=registry)
        self.tokens = Counter("unmask_completion_tokens", "Tokens written.", registry=registry)
        self.abandoned = Counter("unmask_abandoned", "Requests whose client went away.", registry=registry)
        self.waiting = Gauge("unmask_waiting", "Requests in the queue.", registry=registry)
        self.running = Gauge("unmask_running", "Requests in the model.", registry=registry)
        sizes = [2**power for power in range(9)]
        self.batches = Histogram("unmask_batch_requests", "Requests in a batch.", buckets=sizes, registry=registry)


class Measured:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")  # a client's own path would make endless labels
                self.metrics.requests.labels(route, status).inc()
                self.metrics.seconds.labels(route).observe(time.monotonic() - started)
