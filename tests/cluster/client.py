"""Run on the operator's host: stream prompts over gRPC at once, and print the answers as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub


def main(address, key, max_tokens, prompts):
    stub = InferenceStub(grpc.insecure_channel(address))
    sampling = pb.Sampling(max_tokens=int(max_tokens), temperature=0, ignore_eos=True, logprobs=0)

    def answer(prompt):
        tokens, logprobs = [], []
        request = pb.GenerateRequest(token_ids=prompt, sampling=sampling)
        for piece in stub.Generate(request, 240, [("authorization", f"Bearer {key}")]):
            if not tokens:
                sys.stdout.write("streaming\n")
                sys.stdout.flush()
            tokens += piece.token_ids
            logprobs += [entry.logprob for entry in piece.logprobs]
        return tokens, logprobs

    with ThreadPoolExecutor(32) as pool:
        print(json.dumps(list(pool.map(answer, json.loads(prompts)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
