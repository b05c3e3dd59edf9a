"""From a request to its workers' jobs: the template, the tokenizer and the grammar."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from router.assets import ModelAssets
from router.dispatch.fleet import Limits
from router.dispatch.jobs import Job, build_jobs, context_note
from router.protocol.conversation import Chat
from router.protocol.errors import ContextLengthExceeded, InvalidRequest
from router.protocol.request import GenerationRequest, Prompt
from router.text.constraints import build_grammar
from router.text.formats.base import OutputFormat

MAX_PROMPT_CHARS = 2**23
"""The tokenizer can take hundreds of bytes of memory for each."""
MAX_LEAD_CHARS = 2**18
"""Of a call that a prefill begins, times `n`: each choice's parser reads it."""


@dataclass(frozen=True, slots=True)
class Prepared:
    """The jobs, and how to read their output."""

    jobs: list[Job]
    output_format: OutputFormat | None = None
    lead: str = ""
    """What the parser reads in place of a prefill."""
    starts_text: bool = False
    """The output is a text of its own, so a space that only marks its first word is left out."""


def prepare(request: GenerationRequest, assets: ModelAssets, limits: Limits) -> Prepared:
    """Blocks. Raises InvalidRequest."""
    tokenizer, template = assets.tokenizer, assets.template

    def fitting(text: str) -> str:
        too_long = len(text) > limits.max_model_len * tokenizer.max_token_chars
        if too_long and request.sampling.truncate_prompt_tokens is None:
            problem = f"{len(text)} characters can't fit: {context_note(limits.max_model_len)}"
            raise ContextLengthExceeded(request.prompt_field, problem)
        return bounded(text, request.prompt_field)

    def encode(prompt: Prompt) -> Sequence[int]:
        assert not isinstance(prompt, Chat), "a conversation is its request's only prompt"
        if not isinstance(prompt, str):
            return prompt
        if request.suffix:
            fitting(prompt + request.suffix)
            tokens = assets.infill.encode(prompt, request.suffix)
            return tokenizer.with_special_tokens(tokens) if request.add_special_tokens else tokens
        method = tokenizer.encode_prompt if request.add_special_tokens else tokenizer.encode
        return method(fitting(prompt)) if prompt else []

    def jobs(prompts: Iterable[Sequence[int]], grammar: str) -> list[Job]:
        words = [form for word in request.sampling.bad_words for form in tokenizer.word_forms(word)]
        return build_jobs(request, prompts, grammar, words, assets.defaults, limits)

    if not isinstance(chat := request.prompts[0], Chat):
        if len(request.prompts) > 1:  # The suffix is tokenized again with each.
            bounded(request.suffix, "suffix", MAX_PROMPT_CHARS // len(request.prompts))
        grammar = build_grammar(request.constraint, None, [], tokenizer.markers)
        return Prepared(jobs(map(encode, request.prompts), grammar))

    rendered = template.render(chat)
    text = fitting(rendered.text)
    output_format = template.output_format(chat, text, bool(request.constraint))
    required = [tool.function for tool in chat.required]
    grammar = build_grammar(request.constraint, output_format, required, tokenizer.markers)
    lead = template.lead(chat, text, bool(grammar))
    if len(lead) * request.sampling.n > MAX_LEAD_CHARS:
        problem = f"the call that the last one begins, times n, exceeds {MAX_LEAD_CHARS} characters"
        raise InvalidRequest(request.prompt_field, problem)
    # Under a constraint, every space is one that it asked for.
    starts_text = not (request.constraint or template.is_prefilled(chat))
    return Prepared(jobs([template.encode(rendered)], grammar), output_format, lead, starts_text)


def bounded(text: str, field: str, most: int = MAX_PROMPT_CHARS) -> str:
    if len(text) > most:
        raise ContextLengthExceeded(field, f"is longer than {most} characters")
    return text
