"""Between the workers' protocol and the types that know no protobuf."""

from baton.cache.handoff import Handoff
from baton.sampling.params import Sample
from baton.scheduler.plan import Extent
from baton.v1 import worker_pb2 as pb


def handoff_message(source_id: str, address: str, lease_id: str, extent: Extent) -> pb.Handoff:
    return pb.Handoff(
        source_id=source_id,
        source_address=address,
        lease_id=lease_id,
        computed_tokens=extent.tokens,
        pages=extent.pages,
        window_pages=extent.window_pages,
        state_slot=extent.slot,
    )


def handoff_of(message: pb.Handoff) -> Handoff:
    slot = message.state_slot if message.HasField("state_slot") else None
    return Handoff(
        message.source_id,
        message.source_address,
        message.lease_id,
        message.lease_seconds or None,
        Extent(message.computed_tokens, tuple(message.pages), slot, tuple(message.window_pages)),
        message.partial,
    )


def logprobs_message(sample: Sample) -> pb.Logprobs:
    return pb.Logprobs(
        logprob=sample.logprob,
        top_token_ids=[token for token, _ in sample.top],
        top_logprobs=[logprob for _, logprob in sample.top],
    )
