"""Servers on loopback, in this process, and what their tests share."""

import base64
import contextlib
import http.client
import io
import json
import threading
import time
import urllib.parse

import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from hla_jax.server.launch import Server
from hla_jax.server.settings import Settings

NAME = "small"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": [1], "max_tokens": 400, "ignore_eos": True}


class Served:
    def __init__(self, url, key=None):
        self.url, self.key = url, key
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0, timeout=120)

    def with_key(self, key):
        return Served(self.url, key)

    def send(self, method, route, body=None, headers=None):
        """Gives the open connection."""
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc, timeout=120)
        headers = {"content-type": "application/json"} | (headers or {})
        headers |= {"authorization": f"Bearer {self.key}"} if self.key else {}
        connection.request(method, route, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def call(self, method, route, body=None, headers=None):
        return answer_of(self.send(method, route, body, headers))

    def post(self, route, body=None, status=200, headers=None):
        actual, answer = self.call("POST", route, body, headers)
        assert actual == status, answer
        if status != 200:
            assert answer["error"].keys() == {"message", "type", "param", "code"}
        return answer.get("error") or answer

    def post_for_events(self, route, body):
        """Asks for a stream, and gives its chunks."""
        status, text = self.call("POST", route, body | {"stream": True})
        assert status == 200 and text.endswith("data: [DONE]\n\n"), text
        return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-2]]

    def tokens(self, route="/v1/completions", **body):
        answer = self.post(route, {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | body)
        return answer["choices"][0]["token_ids"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1])
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


def answer_of(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if "json" in response.getheader("content-type") else text


@contextlib.contextmanager
def serving(main, canary=None, trial=None, **settings):
    """Takes models, which it does not warm up, or functions that load them."""

    def loader(given):
        def load():
            llm = given() if callable(given) else given
            llm.warm_up = lambda: None
            return llm

        return load

    loaders = {name: loader(each) for name, each in (("main", main), ("canary", canary)) if each}
    server = Server(Settings(NAME, port=0, canary=trial, **settings), loaders)
    (thread := threading.Thread(target=server.run)).start()
    served = Served(server.url)
    served.server, served.thread = server, thread
    try:
        yield served
    finally:
        server.stop()
        server.stop()
        thread.join()
        for llm in (main, canary):
            vars(llm).pop("warm_up", None) if llm else None


@contextlib.contextmanager
def paced(llm):
    """Gives a semaphore, of which each step takes one. So a test decides how far requests get."""
    permits, step = threading.Semaphore(0), llm.engine._core.step

    def waiting_step():
        if permits.acquire(timeout=0.01):
            step()

    llm.engine._core.step = waiting_step
    try:
        yield permits
    finally:
        del llm.engine._core.step


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def kimi_reply(llm, reasoning="why", text="", *calls):
    """The ids of a reply in Kimi K3's format. A call is a tool's name and a city."""

    def element(tag, inside, attributes=""):
        return f"<|open|>{tag}{attributes}<|sep|>{inside}<|close|>{tag}<|sep|>"

    made = "".join(
        element(
            "call", element("argument", city, ' key="city" type="string"'), f' tool="{name}" index="{nth}"'
        )
        for nth, (name, city) in enumerate(calls, 1)
    )
    reply = element("response", text) + (made and element("tools", made))
    return llm.tokenizer.encode(
        f"{reasoning}<|close|>think<|sep|>{reply}<|close|>message<|sep|><|end_of_msg|>", allow_special=True
    )


def data_url(pixels):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def about_images(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
