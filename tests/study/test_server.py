"""The server as the writer: where documents and the key go, and what faults cost."""

import json
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from support.models import need_llama_cpp
from support.writer_server import completion, usual_text, writer_server
from treadle.errors import InputError
from treadle.formats.export import export
from treadle.study.server import ServerError, ServerWriter, server_address
from treadle.study.writer import Ask

KEY = "sk-invented-0123456789abcdef"
SOON = {"retry-after-ms": 1}


def test_only_the_named_address_gets_documents_and_only_one_key(write, server, monkeypatch):
    with writer_server() as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
        for name in ("OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "private")
        assert write().json["complete"]
        assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
        assert not any("private" in str(headers) for headers in server.headers)

        server.answer = lambda _: (307, {"Location": f"{other.url}/chat/completions"}, {})
        outcome = write(out="redirected")
        assert (outcome.code, "redirects" in outcome.err) == (2, True)
        assert not other.headers


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_a_key_that_the_server_echoes_is_neither_stored_nor_shown(
    write, server, tmp_path, monkeypatch, status
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.answer = lambda body: (status, SOON, completion(f"{KEY} {usual_text(body)}")[2])
    outcome = write("--method=paraphrase")
    assert outcome.code == {200: 0, 500: 75}.get(status, 2)
    files = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    everything = "".join([outcome.out, outcome.err, *files])
    assert "[key]" in everything
    assert KEY not in everything


@pytest.mark.parametrize("form", ["http://me:{}@{}/v1", "http://{1}/v1?key={0}", "ftp://{1}/{0}"])
def test_an_address_with_a_secret_is_refused_unseen(cli, learner, documents, server, form):
    address = form.format(KEY, f"127.0.0.1:{server.server_port}")
    outcome = cli("study", learner, documents, "--out", documents / "out", "--writer", address)
    assert (outcome.code, KEY in outcome.err, server.headers) == (2, False, [])


def test_retry_after_is_honoured(write, server):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return completion(usual_text(body)) if times[1:] else (429, {"Retry-After": 1}, {})

    server.answer = answer
    assert write("--method=paraphrase", "--concurrency=1", tokens=1).json["complete"]
    assert server.requests[0] == server.requests[1]
    assert times[1] - times[0] >= 1  # The client's own first pause is at most half of that.


@pytest.mark.parametrize("pause", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_long_retry_after_stops_all_requests(write, server, pause):
    usual = server.answer
    server.answer = lambda b: (429, {"Retry-After": pause}, {}) if server.requests[1:] else usual(b)
    outcome = write("--concurrency=1")
    assert (outcome.code, len(server.requests), "Wait" in outcome.err) == (75, 2, True)


def test_many_requests_are_in_flight(write, server):
    together = threading.Barrier(16, timeout=60)

    def answer(body):
        together.wait()
        return completion(usual_text(body) + str(list(range(200))))

    server.answer = answer
    result = write("--method=paraphrase", "--max-tokens=64").json
    assert result["methods"]["paraphrase"]["requests"] == len(server.requests) == 16


def test_a_server_with_several_models_needs_one_named(write, server):
    server.models = ["small", "large"]
    assert "small, large. Name one with --writer-model" in write().err
    assert write("--writer-model=large").json["writer"] == "large"
    assert {body["model"] for body in server.requests} == {"large"}


def test_another_model_at_the_address_does_not_write_under_the_old_name(write, server):
    assert write("--method=paraphrase", tokens=100).json["writer"] == "mock"
    server.models, server.requests = ["other"], []
    outcome = write("--method=questions", tokens=100)
    assert (outcome.code, "now has other" in outcome.err, server.requests) == (2, True, [])


def test_a_reply_that_trickles_is_timed_out(server, monkeypatch):
    monkeypatch.setattr("treadle.study.server.RETRIES", 0)
    server.answer = lambda _: (200, {}, (*[b"\n"] * 100, json.dumps(completion("a")[2]).encode()))
    writer = ServerWriter(server.url, "mock", None, in_flight=1, timeout=0.2)
    with pytest.raises(ServerError, match="timed out"):
        writer.write(iter([Ask("0" * 32, "Write.", "a.md", 8, 1.0)]), lambda *_: None)


def test_a_refused_document_is_named_and_the_others_are_kept(write, server):
    usual = server.answer
    server.answer = lambda body: (400, {}, b"too long") if "Quessel" in str(body) else usual(body)
    outcome = write()
    assert (outcome.code, "1.md, and refuses" in outcome.err) == (2, True)
    server.answer, server.requests = usual, []
    assert write().json["complete"]
    assert all("Quessel" in str(body) for body in server.requests)


def journal(out):
    """The finished requests of a folder, in the order of their lines."""
    lines = (line for path in out.glob("requests/*.jsonl") for line in path.read_text().split("\n"))
    return [json.loads(line) for line in lines if line.endswith("}}")]


def test_kills_and_faults_change_nothing_and_no_finished_text_is_asked_for_twice(
    write, learner, documents, server, tmp_path
):
    methods = ("--method=active", "--method=paraphrase", "--method=questions")
    calm = write(*methods, out="calm", tokens=4000).json
    rng, out, usual = random.Random(0), tmp_path / "out", server.answer
    is_due, countdown = threading.Event(), [0]

    def answer(body):
        countdown[0] -= 1
        if countdown[0] == 0:
            is_due.set()
        fault = rng.randrange(30)
        if fault == 0:
            time.sleep(1.5)
        faults = [None, None, (500, SOON, {}), (429, SOON, {}), (200, {}, b"<html>"), (200, {}, {})]
        return faults[fault] if fault < len(faults) else usual(body)

    server.answer = answer
    flags = [*methods, "--write-only", "--tokens=4000", "--timeout=1", "--concurrency=8"]
    command = ["study", learner, documents, "--out", out, "--writer", server.url, *flags]
    codes = []
    while 0 not in codes:
        finished = {int(entry["key"][:7], 16) for entry in journal(out)}
        server.requests, countdown[0] = [], rng.randint(1, 60)
        is_due.clear()
        with subprocess.Popen([sys.executable, "-m", "treadle", *map(str, command)]) as process:
            while process.poll() is None and not is_due.wait(0.02):
                pass
            time.sleep(rng.random() / 50)
            process.kill()
        codes.append(process.returncode)
        assert process.returncode in (0, 75, -signal.SIGKILL)
        assert finished.isdisjoint(body["seed"] for body in server.requests)
        if len(codes) == 2:  # As a power cut would leave it.
            with (out / "requests/all.jsonl").open("a") as file:
                file.write('{"key": "0123')
    assert codes.count(-signal.SIGKILL) >= 3
    assert sorted(journal(out), key=str) == sorted(journal(tmp_path / "calm"), key=str)
    assert set(Counter(entry["key"] for entry in journal(out)).values()) == {1}
    for method, its in calm["methods"].items():
        assert (out / f"material/{method}.jsonl").read_bytes() == Path(its["material"]).read_bytes()


@pytest.mark.external
def test_llama_server_writes(cli, learner, chatty, documents, tmp_path, monkeypatch, material):
    need_llama_cpp()
    export(chatty, tmp_path / "writer.gguf", format="gguf")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 2 -c 4096 --offline --api-key {KEY}".split()
    address = f"http://127.0.0.1:{port}"
    command = ["study", learner, documents, "--writer", address, "--write-only", "--json"]
    command += ["--method=active", "--method=paraphrase", "--tokens=300", "--max-tokens=64"]
    with subprocess.Popen(["llama-server", "-m", tmp_path / "writer.gguf", *flags]) as process:
        try:
            while process.poll() is None and not is_healthy(address):
                time.sleep(0.1)
            assert "refuses the key" in cli(*command, "--out", tmp_path / "keyless").err
            monkeypatch.setenv("OPENAI_API_KEY", KEY)
            result = cli(*command, "--out", tmp_path / "out").json
        finally:
            process.terminate()
    assert result["writer"].endswith("writer.gguf")
    for method, counts in result["methods"].items():
        assert counts["texts"] == len(material(method)) > 0
        assert counts["prompt_tokens"] > counts["completion_tokens"] > 0
    assert cli(*command, "--out", tmp_path / "out").json == result  # It needs no server now.


def is_healthy(address):
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"{address}/health", timeout=5):
        return True
    return False


def test_an_address_without_its_scheme_is_not_taken_for_a_model():
    assert server_address("runs/12:30/model") is None
    with pytest.raises(InputError, match="http://localhost:8080/v1"):
        server_address("localhost:8080/v1")
