"""An OpenAI-compatible endpoint.

`transformers serve` is no base for it: that runs the model in a process of its own, which no patch reaches,
fetches the addresses in a request, and lets a request set any generation field, an artifact's path included.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.integrations.chat_request import ChatRequest
from hf_halluguard.integrations.completion import Completion
from hf_halluguard.runtime.guards import Artifacts, Guard, resolve
from hf_halluguard.runtime.responder import Responder

MAX_BODY_BYTES = 50 << 20
MAX_WAITING = 64
_LOOPBACK = ("127.0.0.1", "localhost")


def create_app(responder: Responder, guard: Guard, artifacts: Artifacts = None, host: str = "127.0.0.1") -> Starlette:
    """Requests take turns on the model, so that each gets the text that the library gives it alone."""
    resolve(responder.layout, guard, artifacts)  # a missing calibration stops the start, and not every request
    worker, waiting, name = ThreadPoolExecutor(1), set[asyncio.Future[None]](), responder.layout.name

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": ""}]})

    async def chat(http: Request) -> Response:
        request = await run_in_threadpool(ChatRequest.parse, await _body(http))
        if len(waiting) >= MAX_WAITING:
            raise HTTPException(429, f"{MAX_WAITING} requests are waiting already; try again later.")
        chosen = guard if request.halluguard in (None, True) else request.halluguard
        completion = Completion(responder, request)
        job = asyncio.wrap_future(worker.submit(completion.run, chosen, artifacts))
        watch = asyncio.ensure_future(http.receive())  # after the body, the only message is that the client has gone
        waiting.add(job)
        job.add_done_callback(waiting.discard)
        job.add_done_callback(lambda _: watch.cancel())
        watch.add_done_callback(lambda _: completion.halted.set())

        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        piece, text = await completion.next_piece(), ""  # a refusal comes before it, and so gets its status
        if request.stream:
            return StreamingResponse(_events(completion, head, piece), media_type="text/event-stream")
        while piece is not None:
            text, piece = text + piece, await completion.next_piece()
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": text},
            "finish_reason": completion.finish_reason,
        }
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": completion.usage})

    return Starlette(
        routes=[Route("/v1/models", models), Route("/v1/chat/completions", chat, methods=["POST"])],
        # A web page can reach loopback under a name of its own.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=_LOOPBACK if host in _LOOPBACK else None)],
        exception_handlers={HalluGuardError: _refusal, HTTPException: _refusal},
    )


async def _body(http: Request) -> bytes:
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise HTTPException(415, "Send the request as application/json.")
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"A request may be {MAX_BODY_BYTES >> 20} MB at most.")
    return bytes(body)


async def _events(completion: Completion, head: dict[str, Any], piece: str | None) -> AsyncIterator[bytes]:
    def event(delta: dict[str, str] | None, reason: str | None = None, **rest: Any) -> bytes:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": reason}]
        return b"data: %s\n\n" % msgspec.json.encode(
            head | {"object": "chat.completion.chunk", "choices": choices} | rest
        )

    try:
        yield event({"role": "assistant", "content": ""})
        while piece is not None:
            yield event({"content": piece})
            piece = await completion.next_piece()
        yield event({}, completion.finish_reason)
        if completion.request.stream_options and completion.request.stream_options.include_usage:
            yield event(None, usage=completion.usage)
        yield b"data: [DONE]\n\n"
    finally:
        completion.halted.set()


def _refusal(_: Request, error: Exception) -> Response:
    status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)
