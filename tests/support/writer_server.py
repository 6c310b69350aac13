"""An OpenAI-compatible server on loopback, whose replies follow from the request alone."""

import json
import random
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.tiny import WORDS


def usual_text(body):
    rng, prompt = random.Random(body["seed"]), body["messages"][0]["content"]

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    if "Markdown heading" in prompt:
        return "# Plan\n" + "".join(f"## Way {n}\n{words(6)}\n" for n in range(3))
    if "quiz questions" in prompt:
        return "Question: In which year?\nAnswer: {}.".format(*re.findall(r"\d{4}", prompt))
    return words(20)


def completion(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {}, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(self.headers)
        self.send(200, {}, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        self.server.requests.append(body)
        if answer := self.server.answer(body):  # Otherwise it hangs up.
            self.send(*answer)

    def send(self, status, headers, content):
        """A tuple of bytes is sent slowly, piece by piece."""
        pieces = content if isinstance(content, tuple) else ()
        content = b"".join(pieces) or content
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(data)}
            for name, value in (usual | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            for piece in pieces or [data]:
                self.wfile.write(piece)
                time.sleep(0.05 if pieces else 0)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients are killed in the middle of a request."""


@contextmanager
def writer_server(answer=lambda body: completion(usual_text(body))):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.headers, server.models = answer, [], [], ["mock"]
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
