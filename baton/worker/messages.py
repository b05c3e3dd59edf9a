"""Between the workers' protocol and the types that know no protobuf."""

from baton.cache.handoff import Handoff
from baton.sampling.params import Sample
from baton.scheduler.plan import Extent
from baton.v1 import worker_pb2 as pb


def handoff_message(handoff: Handoff) -> pb.Handoff:
    return pb.Handoff(
        source_id=handoff.source_id,
        source_address=handoff.source_address,
        lease_id=handoff.lease_id,
        lease_seconds=handoff.lease_seconds,
        computed_tokens=handoff.extent.tokens,
        pages=handoff.extent.pages,
        state_slot=handoff.extent.slot,
        partial=handoff.partial,
    )


def handoff_of(message: pb.Handoff) -> Handoff:
    slot = message.state_slot if message.HasField("state_slot") else None
    return Handoff(
        message.source_id,
        message.source_address,
        message.lease_id,
        message.lease_seconds or None,
        Extent(message.computed_tokens, tuple(message.pages), slot),
        message.partial,
    )


def logprobs_message(sample: Sample) -> pb.Logprobs:
    return pb.Logprobs(
        logprob=sample.logprob,
        top_token_ids=[token for token, _ in sample.top],
        top_logprobs=[logprob for _, logprob in sample.top],
    )
