"""Clients that keep a service busy while a test does something to it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.oracle import assert_exact, random_prompt
from tests.support.service import wait_until

_seeds = itertools.count(1000)  # No prompt is sent twice, so none is cached.


class Traffic:
    """Leaving its `with` block waits for the requests in flight, and raises any one's failure."""

    def __init__(self, service, clients=3, prompt_tokens=20, max_tokens=150):
        self.answers = []
        self._service = service
        self._sizes = (prompt_tokens, max_tokens)
        self._done = threading.Event()
        self._pool = ThreadPoolExecutor(clients)
        self._clients = [self._pool.submit(self._send) for _ in range(clients)]

    def __enter__(self):
        wait_until(lambda: self.answers or any(client.done() for client in self._clients), 120)
        return self

    def __exit__(self, *_):
        self._done.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def assert_exact(self, folder):
        for answer in self.answers:
            assert_exact(folder, *answer)

    def _send(self):
        prompt_tokens, max_tokens = self._sizes
        options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        while not self._done.is_set():
            prompt = random_prompt(prompt_tokens, next(_seeds))
            answer = self._service.post(
                "/v1/completions", prompt=prompt, max_tokens=max_tokens, **options
            )
            (choice,) = answer["choices"]
            assert len(choice["token_ids"]) == max_tokens
            self.answers.append((prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]))
