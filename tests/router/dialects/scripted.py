"""Real workers whose model says what a script tells it to. The router doesn't know."""

import json

from baton.sampling.grammar import Grammars
from router.text.tokenizer import load_tokenizer
from tests.router.cluster import Worker
from tests.support.chat_templates import published_template, tokenizer_for
from tests.support.checkpoints import make_checkpoint

END = "<|im_end|>"


def write_checkpoint(folder, context):
    """One small layer, with Qwen3's template."""
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=16)
    sizes |= dict(num_attention_heads=1, num_key_value_heads=1, max_position_embeddings=context)
    make_checkpoint("llama", folder, tokenizer=None, **sizes)
    tokenizer = tokenizer_for(published_template("qwen3"), folder, special=False)
    generation = {"eos_token_id": tokenizer.added[END]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


class Script:
    def __init__(self, folder):
        self.tokenizer = load_tokenizer(folder)
        self._grammars = Grammars(folder, 1000, trust_remote_code=False)
        self.reset()

    def reset(self):
        self.answer = None
        """A text, or a function of the prompt's. With None, the weights answer."""
        self.jobs = []
        """As the router sent them."""
        self.forbidden = []
        """Answers that their request's own grammar wouldn't have let the model give."""

    @property
    def prompts(self):
        return [self.tokenizer.decode(job.prompt) for job in self.jobs]

    def start_decode(self, loop, folder, **settings):
        worker = Worker(loop, "decode", folder, **settings)
        role = worker._server.role
        accept = role._accept
        role._accept = lambda request_id, job, link: accept(request_id, self._force(job), link)
        return worker

    def _force(self, job):
        """With a grammar that allows nothing else."""
        self.jobs.append(job)
        if self.answer is None:
            return job
        prompt = self.tokenizer.decode(job.prompt)
        text = self.answer(prompt) if callable(self.answer) else self.answer
        tokens, end = self.tokenizer.encode(text), self.tokenizer.added[END]
        if job.grammar:
            matcher = self._grammars.matcher(job.grammar, [end])
            if not all(map(matcher.advance, [*tokens, end])):
                self.forbidden.append(text)
        forced = type(job)()
        forced.CopyFrom(job)
        forced.grammar = "start: " + (" ".join(f"<[{token}]>" for token in tokens) or '""')
        forced.end_token_ids[:] = [end]
        return forced
