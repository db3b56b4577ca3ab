"""Clients that send nothing, trickle, or never read cannot keep others out."""

import contextlib
import json
import resource
import select
import socket

import pytest

from hla_jax.server import connections, settings

from support.serving import ENDLESS, answer_of, paced, serving, until

COMPLETE = "/v1/completions"
# Each choice repeats its prompt, so this makes about 0.5 MB in one step.
LARGE = {"prompt": "\x01" * 500, "n": 128, "echo": True, "max_tokens": 0}


def connect(served):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
    return client


def post(client, body):
    data = json.dumps(body).encode()
    head = f"POST {COMPLETE} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
    client.sendall(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)


def is_closed(client):
    try:
        return bool(select.select([client], [], [], 0)[0]) and not client.recv(1 << 16)
    except ConnectionError:
        return True


def dropped(served, reason):
    return served.metric("hla_dropped_connections_total", reason=reason)


@pytest.fixture(scope="module")
def impatient(llm):
    with serving(llm, stall_seconds=0.4, max_open=1) as served:
        yield served


@pytest.mark.parametrize("stream", [True, False])
def test_a_response_that_is_never_read_is_dropped_and_gives_up_its_place(impatient, stream):
    before = dropped(impatient, "unread")
    with connect(impatient) as client:
        post(client, LARGE | {"stream": stream})
        until(lambda: dropped(impatient, "unread") == before + 1)
        until(lambda: impatient.metric("hla_open_requests") == 0)
        impatient.post(COMPLETE, {"prompt": "a", "max_tokens": 0})
        until(lambda: is_closed(client))


def test_a_reader_that_keeps_reading_is_not_stalled(monkeypatch):
    class Transport:
        unsent = 1000

        def get_write_buffer_size(self):
            return self.unsent

    clock, connection = [0], object.__new__(connections._Connection)
    monkeypatch.setattr(connections, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    vars(connection).update(transport=Transport(), _unsent=1000, _last_read=0)
    found = []
    for clock[0], connection.transport.unsent in ((20, 1000), (40, 900), (69, 900), (71, 900)):
        found.append(connection.stall(30))
    assert found == [None, None, None, "unread"]


@pytest.mark.parametrize("first", [b"", b"GET /health/live HTTP/1.1\r\nhost: a\r\n\r\n"], ids=["new", "used"])
def test_headers_that_trickle_are_cut_off(impatient, first):
    before = dropped(impatient, "silent")

    def is_closed_after_another_byte():
        with contextlib.suppress(ConnectionError):
            client.send(b"a")
        return is_closed(client)

    with connect(impatient) as client:
        client.sendall(first + b"GET /")
        until(is_closed_after_another_byte)
    assert dropped(impatient, "silent") == before + 1


def test_a_silent_connection_is_closed_while_one_that_waits_for_its_answer_is_not(impatient, llm):
    with paced(llm) as steps:
        waiting = impatient.send("POST", COMPLETE, ENDLESS | {"max_tokens": 1})
        with connect(impatient) as silent:
            until(lambda: is_closed(silent))
        steps.release(5)
        assert answer_of(waiting)[0] == 200


def test_a_body_that_trickles_gets_408(impatient, monkeypatch):
    monkeypatch.setattr(settings, "BODY_SILENCE_SECONDS", 0.2)
    connection = impatient.send("POST", COMPLETE, None, {"content-length": "100000"})
    while not select.select([connection.sock], [], [], 0.02)[0]:
        connection.send(b" ")
    status, answer = answer_of(connection)
    assert (status, "1,024 bytes a second" in answer["error"]["message"]) == (408, True)


def test_past_the_limit_the_longest_idle_connection_makes_room(llm, monkeypatch):
    monkeypatch.setattr(settings, "MAX_CONNECTIONS", 8)
    with serving(llm, stall_seconds=600) as served, paced(llm) as steps, contextlib.ExitStack() as stack:
        running = served.send("POST", COMPLETE, ENDLESS | {"max_tokens": 1})
        until(lambda: served.metric("hla_open_requests") == 1)
        silent = [stack.enter_context(connect(served)) for _ in range(30)]
        assert served.metric("hla_connections") == 8
        until(lambda: list(map(is_closed, silent)) == [True] * 24 + [False] * 6)
        others = [served.send("POST", COMPLETE, ENDLESS | {"max_tokens": 1}) for _ in range(5)]
        until(lambda: served.metric("hla_open_requests") == 6)
        served.post(COMPLETE, ENDLESS, 429)  # the last connections are kept for /health
        assert served.call("GET", "/health/live")[0] == 200
        steps.release(100)
        assert {answer_of(each)[0] for each in (running, *others)} == {200}


@pytest.mark.parametrize(("files", "limit"), [(1024, 768), (10**6, 4096), (resource.RLIM_INFINITY, 4096)])
def test_the_limit_leaves_the_process_files(monkeypatch, files, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (files, files))
    assert connections.connection_limit() == limit
