"""Seeded streaming load over HTTP, for tests that break things under it."""

import http.client
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

from support.completions import STORY
from support.stack import wait_for

PATIENCE_S = 240
# By a request's number, in each eight. No completion is long enough to complete the pattern.
_EXTRAS = {3: {"guided_regex": "( [a-z]+){200}"}, 6: {"echo": True, "logprobs": 1}}


def seeded_requests(count, seed):
    """Every second one is sampled. Some are too short for prefill, many share a prefix, a few have extras."""
    draw, words = random.Random(seed), STORY.split()

    def request(number):
        start = draw.randrange(0, 60, 5)
        sampling = {"temperature": 0.9, "top_p": 0.95, "seed": draw.getrandbits(32)} if number % 2 else {}
        prompt = " ".join(words[start : start + draw.randint(8, 75)])
        body = {"prompt": prompt, "max_tokens": draw.randint(24, 72), "ignore_eos": True, "temperature": 0}
        return body | sampling | _EXTRAS.get(number % 8, {})

    return [request(number) for number in range(count)]


class Refused(Exception):
    """The gateway did not take the request."""


def stream(url, request):
    """The text. Anything but a whole completion with a clean end raises."""
    body = request | {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)) as link:
        try:
            link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            response = link.getresponse()
        except ConnectionError as error:
            raise Refused(error) from None
        if response.status == http.client.SERVICE_UNAVAILABLE:
            raise Refused(response.read())
        assert response.status == http.client.OK, response.read()
        events = [line[6:].strip() for line in response if line.startswith(b"data: ")]
    assert events[-1] == b"[DONE]", events[-1]
    *pieces, last = map(json.loads, events[:-1])
    assert last.get("usage", {}).get("completion_tokens") == request["max_tokens"], last
    return "".join(piece["choices"][0]["text"] for piece in pieces)


class Traffic:
    """Keeps `at_once` requests in flight. Each round has its own cache salt, so it finds nothing that others left."""

    _salts = itertools.count()

    def __init__(self, send, requests, at_once, *, endless=False):
        self.texts = []  # each with its request's index
        self._send, self._requests, self._endless = send, requests, endless
        self._queue, self._lock, self._stopping = self._rounds(), threading.Lock(), False
        self._pool = ThreadPoolExecutor(at_once)
        self._clients = [self._pool.submit(self._client) for _ in range(at_once)]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._stopping = bool(failure) or self._endless
        self._pool.shutdown(wait=not failure)
        if not failure:
            self._has_ended()

    def wait_for(self, condition):
        """Or for the end of the load. It raises as soon as a request is lost."""
        return wait_for(lambda: self._has_ended() or condition(), PATIENCE_S)

    def wait_for_completions(self, count):
        wanted = len(self.texts) + count
        self.wait_for(lambda: len(self.texts) >= wanted)

    def _has_ended(self):
        return len([client.result() for client in self._clients if client.done()]) == len(self._clients)

    def _rounds(self):
        while True:
            salt = {"cache_salt": str(next(self._salts))}
            yield from enumerate(request | salt for request in self._requests)
            if not self._endless:
                return

    def _client(self):
        while not self._stopping:
            with self._lock:
                index, request = next(self._queue, (None, None))
            if request is None:
                return
            self.texts.append((index, self._send(request)))
