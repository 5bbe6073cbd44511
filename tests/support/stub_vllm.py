"""A stand-in for vLLM and for a file store, for faults and timings that a real one won't show."""

import contextlib

from aiohttp import web

from support.servers import serve_app


class Stub:
    """Answers every completion with `tokens`. `before` may wait, or return a reply of its own."""

    def __init__(self, model="stub", tokens=(5, 6, 2)):
        self.model, self.tokens = model, list(tokens)
        self.before = self.metrics = None
        self.is_up = True
        self.count = self.in_flight = self.peak = 0
        self.files, self.file_statuses, self.file_requests = {}, [], []

    @contextlib.contextmanager
    def serving(self):
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._answer)
        app.router.add_post("/v1/chat/completions", self._answer)
        app.router.add_post("/v1/audio/transcriptions", self._echo_form)
        app.router.add_route("*", "/files/{name}", self._file)
        with serve_app(app) as self.url:
            yield self

    async def _health(self, _):
        return web.Response(status=200 if self.is_up else 503)

    async def _metrics(self, _):
        return web.Response(text=self.metrics()) if self.metrics else web.Response(status=404)

    async def _models(self, _):
        card = {"id": "stub", "root": self.model, "max_model_len": 10_000}
        return web.json_response({"data": [card]})

    async def _answer(self, request):
        body = await request.json()
        self.count += 1
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            own = await self.before(body) if self.before else None
        finally:
            self.in_flight -= 1
        if own is not None or not self.is_up:
            return refusal(500, "the engine is dead") if own is None else own
        choice = {"finish_reason": "stop", "message": {"content": "Fine."}}
        choice |= {"prompt_token_ids": body.get("prompt"), "token_ids": self.tokens}
        usage = {"completion_tokens": len(self.tokens)}
        return web.json_response({"choices": [choice], "usage": usage})

    async def _echo_form(self, request):
        fields = (await request.post()).items()
        text = [[k, v if isinstance(v, str) else v.file.read().hex()] for k, v in fields]
        return web.json_response({"text": text})

    async def _file(self, request):
        self.file_requests.append((request.method, request.headers.get("Authorization")))
        name, data = request.match_info["name"], await request.read()
        if self.file_statuses and (status := self.file_statuses.pop(0)) != 200:
            return web.Response(status=status)
        if request.method == "PUT":
            self.files[name] = data
            return web.Response(status=201)
        return web.Response(body=self.files.get(name), status=200 if name in self.files else 404)


def refusal(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
