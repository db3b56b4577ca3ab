"""`hla serve` as a program, with other programs as its clients."""

import asyncio
import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

import hla_jax
from hla_jax.cli.tables.serving import show_serving
from hla_jax.tools.bench import harness
from hla_jax.tools.bench import serving as bench
from hla_jax.tools.stress.local import local_server

from support.checkpoints import ROOT
from support.family_cases import committed
from support.process import two_processes
from support.serving import ENDLESS, HELLO, Served, answer_of, serving, until

pytestmark = pytest.mark.slow
SMALL = ["--engine", "step_tokens=16", "--engine", "page_size=16", "--engine", "device_tokens=512"]


def url_of(process):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if "Ready to serve" in line:
            return re.search(r"Listening on (\S+)", "".join(lines))[1]
    pytest.fail("".join(lines))


@pytest.fixture
def demo_url():
    engine = "--engine", "device_tokens=4096", "--engine", "step_tokens=256"
    with local_server("demo", *engine, "--stall-seconds", "4") as url:
        yield url


def test_stress_and_then_fuzzing_from_the_schema(demo_url, hla, tmp_path):
    options = ["--url", demo_url, "--clients", 32, "--seconds", 15, "--cases", 40, "--document-tokens", 2000]
    untimed = ["--first-token-seconds", 1000, "--token-seconds", 1000, "--disconnects", 0.3]
    report = json.loads(hla("stress", *options, *untimed, "--json", "--plot", tmp_path / "plot.png").out)
    assert report["cases"].keys() == {"right", "left"}
    assert report["stalls"]["dropped"] >= 4 + 64
    assert min(report["engine"][name] for name in ("sliced_steps", "prefix_hits", "evicted_pages")) > 0
    assert all(each["answers"] for each in report["percentiles"].values())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    fuzz = [Path(sys.executable).with_name("schemathesis"), "run", f"{demo_url}/openapi.json", "--seed", "0"]
    fuzz += ["--max-examples", "40", "--checks", "not_a_server_error", "--phases", "coverage,fuzzing"]
    run = subprocess.run([*fuzz, "--request-timeout", "100"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]
    served = Served(demo_url)
    for status in ("200", "400"):
        for route in ("completions", "chat/completions", "responses"):
            assert served.metric("hla_requests_total", route=f"POST /v1/{route}", status=status) > 0
    assert served.metric("hla_requests_total", status="500") == 0


def test_lm_evals_local_completions_gives_the_librarys_results(tmp_path):
    completions = pytest.importorskip("lm_eval.models.openai_completions")
    harness.write_tasks(tmp_path, 4)
    with serving(llm := harness.our_model("auto", True)) as served:
        recipe = re.search(r"base_url=http://127.0.0.1:8000(\S+)`", (ROOT / "docs/serving.md").read_text())[1]
        names = {"NAME": "small", "SOURCE": harness.SMOLLM2, "LIMIT": str(llm.context_limit)}
        arguments = f"base_url={served.url}" + re.sub("|".join(names), lambda name: names[name[0]], recipe)
        theirs = completions.LocalCompletionsAPI.create_from_arg_string(arguments, {"batch_size": 4})
        assert theirs.max_length + 1 == llm.context_limit > 2048
        served_results = {task: harness.run_task(theirs, tmp_path, task) for task in ("choice", "generation")}
    for task, result in served_results.items():
        expected = harness.run_task(llm, tmp_path, task)
        assert result["metrics"] == expected["metrics"]
        assert harness.largest_difference(result["responses"], expected["responses"]) < 1e-4


def test_a_source_that_does_not_load_and_a_port_in_use_end_it_with_the_cause(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, phrase in ((0, "config.json"), (taken.getsockname()[1], "cannot listen")):
            command = [sys.executable, "-m", "hla_jax.cli", "serve", tmp_path, "--port", str(port)]
            run = subprocess.run(command, capture_output=True, text=True, timeout=100)
            assert (run.returncode, phrase in run.stderr, "Traceback" in run.stderr) == (2, True, False)


SERVE = """
from hla_jax import cli
cli.main({arguments!r} + ["--coordinator", address, "--processes", "2", "--process-id", str(number)])
"""


@pytest.mark.parametrize("draft", [[], ["--draft", "ngram", "--draft-tokens", "3"]], ids=["plain", "draft"])
def test_two_processes_serve_from_a_mesh_and_drain_on_sigterm(tmp_path, draft):
    source, expected = committed("llama")
    folder = shutil.copytree(source, tmp_path / "llama")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + nth): nth for nth in range(96)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    ids, greedy = expected["input_ids"].tolist(), expected["greedy_logits"].argmax(axis=1).tolist()
    arguments = ["serve", str(folder), "--port", "0", "--mesh", "pp=2,tp=2", *SMALL, *draft]
    with two_processes(SERVE.format(arguments=arguments), joined=False) as processes:
        served = Served(url_of(processes[0]))
        with contextlib.closing(served.send("POST", "/v1/completions", ENDLESS | {"timeout": 1000})):
            until(lambda: served.metric("hla_running") == 1)
            assert served.tokens(prompt=ids, max_tokens=len(greedy)) == greedy
        assert served.metric("hla_sliced_steps_total") > 0
        served.post("/v1/completions", ENDLESS | {"timeout": 1e-3}, 408)
        session = f"/v1/sessions/{served.post('/v1/sessions')['id']}"
        served.post(f"{session}/append", {"prompt": ids[:-3]})
        assert served.tokens(f"{session}/completions", prompt=ids[-3:], max_tokens=len(greedy)) == greedy
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [10, 20]}}}
        sampled = {"response_format": schema, "logit_bias": {"5": 1}, "min_p": 0.1, "presence_penalty": 1}
        reply = served.post(f"{session}/completions", sampled | {"prompt": "a"})
        assert reply["choices"][0]["text"] in ("10", "20")
        served.call("DELETE", session)
        session = f"/v1/sessions/{served.post('/v1/sessions')['id']}"
        for _ in range(2):
            reply = served.post(f"{session}/chat/completions", sampled | {"messages": HELLO})
            assert reply["choices"][0]["message"]["content"] in ("10", "20")
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        served.call("DELETE", session)
        assert served.tokens(prompt=[5] * 8, max_tokens=12, logit_bias={"5": 100}) == [5] * 12
        assert bool(served.metric("hla_spec_decode_num_accepted_tokens_total")) == bool(draft)
        assert served.metric("hla_held_pages") == served.metric("hla_compilations") == 0
        last = served.send("POST", "/v1/completions", ENDLESS | {"max_tokens": 60})
        until(lambda: served.metric("hla_running") == 1)
        for process in processes:
            process.send_signal(signal.SIGTERM)
        assert answer_of(last)[1]["usage"]["completion_tokens"] == 60
        assert [process.wait(60) for process in processes] == [0, 0]


def test_the_benchmark_compares_the_same_tokens(tmp_path, capsys):
    llm = hla_jax.load("demo")
    with serving(llm) as served:
        stall = asyncio.run(bench._stall(served.url, 4096, 8))
        streams = asyncio.run(bench._streams(served.url, 4, 1))
        overhead = bench._overhead(served.url, "demo", "auto", 4, 1, tmp_path)
    assert overhead["same_tokens"] and llm.stats.sliced_steps > 0
    show_serving("serve", {"stall": stall, "streams": streams, "overhead": {"demo": overhead}})
    assert "beside 4,096 tokens" in capsys.readouterr().out
