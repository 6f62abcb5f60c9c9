"""A server's paths, and who may use them. Only a prediction shows anything of an event."""

import hmac
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from pydantic_core import from_json, to_json

from reweigh.streams.core.codecs.values import Reason
from reweigh.streams.core.rows import Headers
from reweigh.streams.serve.batcher import DISK_FAILED, RETRY_SOON, Batcher, PostedEvent, Posting
from reweigh.streams.serve.http import Request, Respond, Response, refusal
from reweigh.streams.serve.journal import Journal
from reweigh.streams.serve.published import LastPublished
from reweigh.streams.serve.vitals import ServerVitals

PREDICT = b"/v1/predict"
MAX_LIST_EVENTS = 1000

TEXT = b"content-type: text/plain; charset=utf-8\r\n"
METRICS = f"content-type: {CONTENT_TYPE_PLAIN_0_0_4}\r\n".encode()
NOT_FOUND = refusal(404, "not_found", "post events to /v1/predict; /openapi.json lists the other paths")
ONLY_GET = refusal(405, "bad_method", "use GET", b"allow: GET, HEAD\r\n")
ONLY_POST = refusal(405, "bad_method", "use POST", b"allow: POST\r\n")
UNAUTHORIZED = refusal(
    401, "unauthorized", "send REWEIGH_SERVE_TOKEN as `Authorization: Bearer TOKEN`", b"www-authenticate: Bearer\r\n"
)
FROM_A_PAGE = refusal(403, "forbidden", "a web page may post events only if REWEIGH_SERVE_TOKEN is set")
NOT_JSON = refusal(415, "bad_content_type", "send JSON, uncompressed, with `Content-Type: application/json`")
LIST_TOO_LONG = refusal(413, "too_large", f"a list may hold at most {MAX_LIST_EVENTS:,} events")
NO_PREDICTOR = refusal(503, "not_ready", "the ensemble's weights have not been seen yet", RETRY_SOON)
STOPPING = refusal(503, "not_ready", "the server is stopping", RETRY_SOON)
BACKLOG_FULL = refusal(503, "backlog_full", "the replies that Kafka lacks have filled serve.max_backlog_mb", RETRY_SOON)


class Api:
    def __init__(
        self,
        token: bytes | None,
        batcher: Batcher,
        journal: Journal,
        published: LastPublished,
        vitals: ServerVitals,
        openapi: bytes,
    ) -> None:
        self.registry = CollectorRegistry()
        self._token, self._batcher, self._journal, self._published = token, batcher, journal, published
        self._vitals = vitals
        self._pages: dict[bytes, Callable[[], Response]] = {
            b"/healthz": lambda: Response(200, b"ok\n", TEXT),
            b"/readyz": lambda: self.why_not_ready() or Response(200, b"ok\n", TEXT),
            b"/metrics": lambda: Response(200, generate_latest(self.registry), METRICS),
            b"/openapi.json": lambda: Response(200, openapi),
        }

    def why_not_ready(self) -> Response | None:
        if self._vitals.stopping:
            return STOPPING
        if not self._published.predictor:
            return NO_PREDICTOR
        if self._journal.is_full:
            return BACKLOG_FULL
        return DISK_FAILED if self._journal.write_error else None

    def screen(self, request: Request) -> Response | None:
        if request.path != PREDICT:
            if request.path not in self._pages:
                return NOT_FOUND
            return None if request.method in (b"GET", b"HEAD") else ONLY_GET
        if request.method != b"POST":
            return ONLY_POST
        headers = request.headers
        if self._token:
            scheme, _, token = headers.get("authorization", b"").partition(b" ")
            if not (hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"):
                return UNAUTHORIZED
        elif "origin" in headers:  # any site that is open in a browser on this machine can reach loopback
            return FROM_A_PAGE
        media_type = headers.get("content-type", b"").partition(b";")[0].strip().lower()
        is_json = media_type == b"application/json" or media_type.endswith(b"+json")
        return None if is_json and headers.get("content-encoding", b"identity") == b"identity" else NOT_JSON

    def handle(self, request: Request, respond: Respond) -> None:
        if request.path != PREDICT:
            respond(self._pages[request.path]())
        elif refused := self.why_not_ready():
            respond(refused)
        elif request.body.lstrip().startswith(b"["):
            self._predict_list(request, respond)
        else:
            self._batcher.submit(Posting(self._posted(request, [request.body]), False, respond))

    def count(self, request: Request, response: Response, seconds: float) -> None:
        if request.path != PREDICT:
            return
        if response.reason:
            self._vitals.refused[response.status, response.reason] += 1
        else:
            self._vitals.answered += 1
            self._vitals.latest_latencies.append(seconds)

    def _predict_list(self, request: Request, respond: Respond) -> None:
        """Each event is written out again, as a `decoder` is given the bytes of one record."""
        try:
            events = from_json(request.body, allow_inf_nan=True)
            values = [to_json(event, inf_nan_mode="constants") for event in events[: MAX_LIST_EVENTS + 1]]
        except ValueError as error:
            respond(refusal(400, Reason.BAD_JSON.value, str(error)))
            return
        if not values:
            respond(Response(200, b"[]"))
        elif len(values) > MAX_LIST_EVENTS:
            respond(LIST_TOO_LONG)
        else:
            self._batcher.submit(Posting(self._posted(request, values), True, respond))

    def _posted(self, request: Request, values: list[bytes]) -> list[PostedEvent]:
        request.headers.pop("authorization", None)
        headers: Headers = list(request.headers.items())
        timestamp = int(1000 * self._vitals.now())
        return [PostedEvent(value, headers, timestamp) for value in values]
