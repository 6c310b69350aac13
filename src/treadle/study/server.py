"""The writer that is an OpenAI-compatible server. Nothing is sent to any other address."""

import asyncio
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from treadle.console import warn
from treadle.errors import EXIT_STOPPED, InputError, TreadleError
from treadle.evals.answers import split_thought
from treadle.extras import require
from treadle.study.writer import Ask, Keep, Reply
from treadle.tables.remarks import some_of
from treadle.text.printable import printable

if TYPE_CHECKING:
    from openai import AsyncOpenAI

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 6
_LONGEST_PAUSE = 120  # Seconds, as in the client.
_SHORTEST_SECRET = 16  # Local servers take keys such as "none", which a text may well contain.


class ServerError(TreadleError):
    """The server is down, slow or overloaded, and the same command continues."""

    exit_code = EXIT_STOPPED


def server_address(writer: str) -> str | None:
    """The base URL that `writer` spells, or None if it names a model."""
    if "://" not in writer and not re.fullmatch(r"[\w.-]+:\d+(/|/(.*/)?v1\b.*)?", writer):
        return None
    try:
        parts = urlsplit(writer)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or re.search(r"[@?#\\\s]", writer):  # Not echoed: it may hold a password.
        raise InputError(
            "--writer takes a model, or an address such as http://localhost:8080/v1, without a "
            f"user, password or query. Put a key into ${KEY_VARIABLE}."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=path or "/v1").geturl()


class ServerWriter:
    def __init__(
        self, address: str, model: str | None, earlier: str | None, in_flight: int, timeout: float
    ) -> None:
        """`earlier` is the study's last model at this address, which finished texts are under."""
        require("openai", extra="server", purpose="A server as the writer")
        self._address, self._in_flight, self._timeout = address, in_flight, timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise InputError(f"${KEY_VARIABLE} has characters that no key has. Set it again.")
        self.identity = model or earlier or self._only_model()
        self._is_assumed = bool(earlier and not model)

    def write(self, asks: Iterator[Ask], keep: Keep) -> None:
        if self._is_assumed:
            self._check_model()
        asyncio.run(self._write(asks, keep))

    def close(self) -> None:
        """No connection outlasts a call."""

    def _client(self) -> "AsyncOpenAI":
        with _without_client_settings():
            import httpx2
            import openai

            seconds = self._timeout

            class Punctual(httpx2.AsyncClient):
                """The usual timeout starts anew at each byte, and gateways send blank lines."""

                async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
                    options["stream"] = False
                    try:
                        return await asyncio.wait_for(super().send(request, **options), seconds)
                    except TimeoutError as error:
                        raise httpx2.ReadTimeout("timed out", request=request) from error

            direct = Punctual(
                trust_env=False,  # No proxy and no .netrc.
                follow_redirects=False,
                verify=httpx2.create_ssl_context(),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            )
            return openai.AsyncOpenAI(
                base_url=self._address,
                api_key=self._key or "none",
                http_client=direct,
                timeout=httpx2.Timeout(self._timeout, connect=min(10, self._timeout)),
                max_retries=RETRIES,
            )

    async def _models(self) -> list[str] | None:
        async with self._client() as client:
            try:
                return [self._quoted(model.id) for model in (await client.models.list()).data]
            except Exception as error:
                if getattr(error, "status_code", None) not in (404, 405, 501):
                    raise self._explained(error, "its models") from None
                return None

    def _only_model(self) -> str:
        if (names := asyncio.run(self._models())) is None:
            return "default"  # A server without a list has one model, or will say otherwise.
        if len(names) != 1:
            listed = some_of(names, 10) or "no model"
            raise InputError(f"{self._address} has {listed}. Name one with --writer-model.")
        return names[0]

    def _check_model(self) -> None:
        """llama-server answers to any name, so another model's texts would pass for this one's."""
        names = asyncio.run(self._models())
        if names and self.identity not in names:
            raise InputError(
                f"This study was written by {self.identity}, and {self._address} now has "
                f"{some_of(names, 10)}. Give --writer-model: the old name to continue, or a new "
                "one to write everything anew."
            )
        self._is_assumed = False

    async def _write(self, asks: Iterator[Ask], keep: Keep) -> None:
        has_written, failures_in_a_row = False, 0
        failure: TreadleError | None = None
        stop: TreadleError | None = None

        async def work(client: "AsyncOpenAI") -> None:
            nonlocal has_written, failures_in_a_row, failure, stop
            while not stop and failures_in_a_row < self._in_flight and (ask := next(asks, None)):
                try:
                    reply = await self._reply(client, ask)
                except Exception as error:  # The client passes on whatever a bad body raises.
                    failure = self._explained(error, f"a text on {ask.document}")
                    failures_in_a_row += 1
                    # The client has given up, and the server's last word still holds.
                    if (pause := _retry_after(error)) > _LONGEST_PAUSE:
                        stop = ServerError(f"{failure} Wait {pause:,.0f} seconds, as it asks.")
                    else:
                        await asyncio.sleep(pause)
                else:
                    keep(ask, reply)
                    has_written, failures_in_a_row = True, 0

        async with self._client() as client:
            await asyncio.gather(*(work(client) for _ in range(self._in_flight)))
        if stop:
            raise stop
        if failure and not has_written:
            raise failure
        if failure:
            warn(f"some requests failed, and will be sent again. {failure}")

    async def _reply(self, client: "AsyncOpenAI", ask: Ask) -> Reply:
        for _ in range(RETRIES):  # The client repeats a request that fails, but not a garbled one.
            with suppress(ValueError, TypeError, AttributeError, IndexError):
                return await self._request(client, ask)
        return await self._request(client, ask)

    async def _request(self, client: "AsyncOpenAI", ask: Ask) -> Reply:
        answer = await client.chat.completions.create(
            model=self.identity,
            messages=[{"role": "user", "content": ask.prompt}],
            max_tokens=ask.max_tokens,
            temperature=ask.temperature,
            seed=int(ask.key[:7], 16),
        )
        choice, usage = answer.choices[0], answer.usage
        text = split_thought(choice.message.content or "")[1] or ""
        return Reply(
            self._without_key(text) if len(self._key) >= _SHORTEST_SECRET else text,
            choice.finish_reason in ("length", "content_filter", "abort", "error"),
            int(usage.prompt_tokens or 0) if usage else 0,
            int(usage.completion_tokens or 0) if usage else 0,
            self.identity,
        )

    def _explained(self, error: Exception, wanted: str) -> TreadleError:
        status = getattr(error, "status_code", 0)
        start = f"{self._address} was asked for {wanted}"
        response = getattr(error, "response", None)
        said = f"{status} {response.text}" if status and response is not None else str(error)
        said = printable(" ".join(self._without_key(said).split()))[:300].rstrip(".")
        if 300 <= status < 400:
            return InputError(
                f"{start}, and redirects. Documents go only to the address that you name, so give "
                "the final one as --writer."
            )
        if status in (401, 403):
            return InputError(f"{start}, and refuses the key in ${KEY_VARIABLE}: {said}.")
        if 400 <= status < 500 and status not in (408, 409, 429):
            return InputError(f"{start}, and refuses: {said}.")
        if not type(error).__module__.startswith("openai"):
            said = "the answer is not in OpenAI's format"
        return ServerError(f"{start}: {said}. Finished texts are kept; the same command continues.")

    def _quoted(self, text: str) -> str:
        return printable(self._without_key(text) if len(self._key) >= _SHORTEST_SECRET else text)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _retry_after(error: Exception) -> float:
    """The seconds that a failed request's `Retry-After` names, as a number or by a date."""
    header = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    with suppress(ValueError):
        is_number = re.fullmatch(r"[\d.]+", header)
        return (
            float(header) if is_number else parsedate_to_datetime(header).timestamp() - time.time()
        )
    return 0


@contextmanager
def _without_client_settings() -> Iterator[None]:
    """The client would add headers and keys from these, which are meant for another server."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
