"""One request's output: how it is sampled, what is sent for each step, and when it ends."""

from collections.abc import Sequence

from baton.sampling.grammar import GrammarError, Matcher
from baton.sampling.logits_processor import LogitsParams, LogitsProcessor
from baton.sampling.params import Sample, SamplingParams
from baton.v1 import worker_pb2 as pb
from baton.worker.messages import logprobs_message


def sampling_of(request: pb.Generate, matcher: Matcher | None) -> SamplingParams:
    """As it stands after the output that the request already has. Raises GrammarError."""
    params = LogitsParams(
        bias=dict(request.logit_bias),
        presence=request.presence_penalty,
        frequency=request.frequency_penalty,
        repetition=request.repetition_penalty or 1.0,
        min_tokens=request.min_tokens,
        stop_tokens=tuple(request.stop_token_ids),
        bad_words=[tuple(word.token_ids) for word in request.bad_words],
        allowed=request.allowed_tokens,
    )
    processor = None
    if matcher or not params.neutral:
        processor = LogitsProcessor(params, request.prompt, matcher)
        if not all(map(processor.push, request.output)):
            raise GrammarError("the grammar refuses the output so far")
    return SamplingParams(
        temperature=request.temperature,
        top_k=request.top_k or None,
        top_p=request.top_p if request.HasField("top_p") else 1.0,
        min_p=request.min_p,
        seed=request.seed,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        prompt_logprobs=request.prompt_logprobs if request.HasField("prompt_logprobs") else None,
        prompt_length=len(request.prompt),
        processor=processor,
    )


class Stream:
    def __init__(self, request: pb.Generate) -> None:
        self.remaining = request.max_tokens - len(request.output)
        self._stop_tokens = frozenset(request.stop_token_ids)

    def output(self, samples: Sequence[Sample]) -> pb.Output:
        """Up to the one that ends the request, or to one with a fault."""
        output = pb.Output()
        for sample in samples:
            if sample.fault or output.finish_reason:
                break
            self.remaining -= 1
            output.token_ids.append(sample.token)
            if sample.logprob is not None:
                output.logprobs.append(logprobs_message(sample))
            if sample.token in self._stop_tokens:
                output.finish_reason = pb.STOP
            elif self.remaining == 0:
                output.finish_reason = pb.LENGTH
        return output
