"""One request's output: how it is sampled, what is sent for each token, and when it ends."""

from baton.sampling import Sample, Sampling
from baton.v1 import worker_pb2 as pb


def sampling_of(request: pb.Generate) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_k=request.top_k or None,
        top_p=request.top_p if request.HasField("top_p") else 1.0,
        seed=request.seed,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
    )


class Stream:
    def __init__(self, request: pb.Generate) -> None:
        self._remaining = request.max_tokens
        self._stop_tokens = frozenset(request.stop_token_ids)

    def output(self, sample: Sample) -> pb.Output:
        self._remaining -= 1
        output = pb.Output(token_ids=(sample.token,))
        if sample.token in self._stop_tokens:
            output.finish_reason = pb.STOP
        elif self._remaining == 0:
            output.finish_reason = pb.LENGTH
        if sample.logprob is not None:
            output.logprobs.add(
                logprob=sample.logprob,
                top_token_ids=[token for token, _ in sample.top],
                top_logprobs=[logprob for _, logprob in sample.top],
            )
        return output
