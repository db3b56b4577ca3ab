"""Readiness, a full queue, deadlines, clients that leave, faults and draining."""

import threading

import pytest

from hla_jax.engine.requests import Generation

from support.checkpoints import load_small
from support.serving import ENDLESS, answer_of, paced, serving, until

COMPLETE = "/v1/completions"
GREEDY = {"temperature": 0, "return_token_ids": True}


def test_a_request_that_comes_before_readiness_waits(llm, demo):
    loaded = threading.Event()
    with serving(lambda: loaded.wait() and llm) as served:
        early = served.send("POST", COMPLETE, ENDLESS | GREEDY | {"max_tokens": 3})
        until(lambda: served.metric("hla_open_requests") == 1)
        assert [served.call("GET", f"/health/{name}")[0] for name in ("live", "ready")] == [200, 503]
        assert served.post(COMPLETE, ENDLESS | {"timeout": 0.01}, 408)["code"] == "deadline_exceeded"
        loaded.set()
        expected = demo.generate([1], max_new_tokens=3, ignore_eos=True).tokens
        assert answer_of(early)[1]["choices"][0]["token_ids"] == expected
        assert served.call("GET", "/health/ready")[0] == 200
        counts = [served.metric(f"hla_{name}_seconds_count") for name in ("first_token", "token")]
        assert counts == [1, 2]
        assert served.metric("hla_tokens_total", kind="generated") == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(llm, stream):
    with serving(llm) as served, paced(llm) as steps:
        connection = served.send("POST", COMPLETE, ENDLESS | {"stream": stream})
        steps.release(3)
        until(lambda: served.metric("hla_token_seconds_count") == 2)
        assert served.metric("hla_held_pages") == 1
        connection.close()
        until(lambda: served.metric("hla_held_pages") == served.metric("hla_open_requests") == 0)
        assert served.metric("hla_errors_total", code="client_left") == 1


@pytest.mark.parametrize(("max_open", "first"), [(1, {}), (9, {"n": 4})])
def test_a_full_queue_answers_429(demo_folder, max_open, first):
    llm = load_small(demo_folder, max_waiting=0)
    with serving(llm, max_open=max_open) as served, paced(llm) as steps:
        connection = served.send("POST", COMPLETE, {"prompt": "a", "max_tokens": 2} | first)
        until(lambda: served.metric("hla_waiting") > 0)
        assert served.post(COMPLETE, {"prompt": "a", "stream": True}, 429)["type"] == "rate_limit_error"
        steps.release(100)
        assert answer_of(connection)[0] == 200
        until(lambda: served.metric("hla_open_requests") == 0)
        served.post(COMPLETE, {"prompt": "a"})


def test_a_deadline_is_an_error_also_inside_a_stream(llm, monkeypatch):
    clock = [0]
    monkeypatch.setattr(llm.engine._core.clock, "now", lambda: clock[0])
    with serving(llm) as served, paced(llm) as steps:
        whole, stream = (
            served.send("POST", COMPLETE, ENDLESS | {"timeout": 500, "stream": s}) for s in (False, True)
        )
        until(lambda: served.metric("hla_waiting") == 2)
        steps.release(2)
        until(lambda: served.metric("hla_token_seconds_count") == 2)
        clock[0] = 600
        steps.release()
        assert answer_of(whole)[0] == 408
        assert '"code":"deadline_exceeded"' in answer_of(stream)[1].split("data: ")[3]


def test_one_requests_fault_leaves_the_others_running(llm, demo, monkeypatch, caplog):
    receive = Generation.receive

    def faulty(self, position, *rest):
        if self.tokens[0] == 2 and position == 3:
            raise RuntimeError(self.tokens[0] * "secret")
        receive(self, position, *rest)

    expected = demo.generate([[1], [3]], max_new_tokens=9, ignore_eos=True)
    monkeypatch.setattr(Generation, "receive", faulty)
    with serving(llm) as served, paced(llm) as steps:
        bodies = [ENDLESS | GREEDY | {"prompt": [token], "max_tokens": 9} for token in (1, 2, 3)]
        connections = [served.send("POST", COMPLETE, body) for body in bodies]
        until(lambda: served.metric("hla_waiting") == 3)
        steps.release(1000)
        (_, first), (status, failed), (_, third) = map(answer_of, connections)
        assert [each["choices"][0]["token_ids"] for each in (first, third)] == [
            each.tokens for each in expected
        ]
        assert (status, failed["error"]["type"]) == (500, "server_error")
        assert served.metric("hla_held_pages") == 0
    assert "RuntimeError at" in caplog.text and "secretsecret" not in caplog.text


@pytest.mark.parametrize(("drain_seconds", "status"), [(100, 200), (0.3, 503)])
def test_draining_finishes_open_requests_in_time_and_takes_no_more(llm, drain_seconds, status):
    with serving(llm, drain_seconds=drain_seconds) as served, paced(llm) as steps:
        connection = served.send("POST", COMPLETE, ENDLESS | {"max_tokens": 5})
        until(lambda: served.metric("hla_waiting") == 1)
        served.server.stop()
        if status == 200:
            until(lambda: served.call("GET", "/health/ready")[0] == 503)
            served.post(COMPLETE, {"prompt": "a"}, 503)
            steps.release(5)
        assert answer_of(connection)[0] == status
        served.thread.join(30)
        assert not served.thread.is_alive()
    until(lambda: llm.stats.held_pages == llm.stats.waiting == 0, 1)


def test_the_tiers_are_in_the_metrics(demo_folder):
    with serving(load_small(demo_folder, device_tokens=48, host_tokens=464)) as served:
        served.tokens(prompt=list(range(200)))
        assert served.metric("hla_tier_hits_total", tier="host", configuration="main") > 0
        assert served.metric("hla_free_pages") == served.metric("hla_total_pages") == 32
