"""Clients that keep a service busy while a test does something to it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.oracle import assert_exact, logprob_error, random_prompt
from tests.support.service import wait_until

_seeds = itertools.count(1000)  # No prompt is sent twice, so none is cached.


class Traffic:
    """Leaving its `with` block waits for the requests in flight, and raises any one's failure."""

    def __init__(self, service, clients=3, prompt_tokens=20, max_tokens=150, pause=0):
        self._pause = pause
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

    def count_exact(self, *folders):
        """How many answers are wholly each folder's. One that is no folder's is an error."""
        counts = [0] * len(folders)
        for answer in self.answers:
            errors = [logprob_error(folder, *answer) for folder in folders]
            assert_exact(folders[best := errors.index(min(errors))], *answer)
            counts[best] += 1
        return counts

    def _send(self):
        prompt_tokens, max_tokens = self._sizes
        options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        while not self._done.wait(self._pause):
            prompt = random_prompt(prompt_tokens, next(_seeds))
            answer = self._service.post(
                "/v1/completions", prompt=prompt, max_tokens=max_tokens, **options
            )
            (choice,) = answer["choices"]
            assert len(choice["token_ids"]) == max_tokens
            self.answers.append((prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]))
