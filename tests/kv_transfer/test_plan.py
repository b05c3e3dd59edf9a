"""The transfer plan between any two divisions of a model, followed byte by byte."""

from collections import Counter

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cache.layout import FULL, STATE, Field, Layout
from baton.cache.pools import Pools
from baton.layers.builder import Builder
from baton.parallel import Group, Mesh, Shard
from baton.scheduler.plan import Extent
from kv_transfer.handshake import regions_of
from kv_transfer.plan import Route

SOURCE, TARGET = Extent(0, (3, 1, 4, 2), 2), Extent(0, (2, 4, 1, 3), 1)
ONE = Group()


def pools_of(ranks, heads, groups, layers, data=ONE):
    """Each rank's in one attention group, with shared keys, a latent, a state and a convolution."""
    result = []
    for rank in range(ranks):
        build = Builder(None, None, None, 64, 2, None, Mesh(Group(rank, ranks), data), False)
        layout = Layout()
        own, shared = build.heads(heads), build.heads(groups, shared=True)
        for _ in range(layers):
            layout.declare(Field("keys", FULL, shared, (2, 3), torch.int32))
            layout.declare(Field("latent", FULL, 1, (5,), torch.int32))
            layout.declare(Field("ssm", STATE, own, (2,), torch.int32))
            channels = own * 2 + shared * 3 + shared * 3
            layout.declare(Field("window", STATE, 1, (2, channels), torch.int32))
        if not all(rule(ranks) for rule in build.rules):
            return None
        result.append(Pools(layout, dict(kv=5, window=5, state=3), torch.device("cpu")))
    return result


def share_of(whole, field):
    """By plain indexing, as a layer would have computed it."""
    for axis, size in ((1, field.heads), (-1, field.shape[-1])):
        whole = whole.index_select(
            axis, torch.tensor([i for r in Shard.of(size).ranges for i in r])
        )
    return whole


def as_bytes(pools):
    return [pool.flatten(1).numpy().view(np.uint8) for pool in pools.tensors.values()]


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([1, 2, 3, 4, 6, 8, 24]), st.integers(1, 3), st.data())
def test_each_byte_of_each_rank_is_filled_once_with_its_own_value(groups, layers, data):
    sizes = st.sampled_from([n for n in range(1, 17) if pools_of(n, 48, groups, 1)])

    def of_any_group():
        ranks = data.draw(sizes)
        count = data.draw(st.integers(1, 16 // ranks))
        return pools_of(
            ranks, 48, groups, layers, Group(data.draw(st.integers(0, count - 1)), count)
        )

    sources, targets = of_any_group(), of_any_group()
    (whole,) = pools_of(1, 48, groups, layers)
    wholes = [torch.randint_like(pool, 2**31 - 1) for pool in whole.tensors.values()]
    for pools in sources:
        for (field, pool), values in zip(pools.tensors.items(), wholes, strict=True):
            pool.copy_(share_of(values, field))

    for rank, pools in enumerate(targets):
        route = Route(rank, regions_of(pools), [regions_of(each) for each in sources])
        writes = [np.zeros_like(pool) for pool in as_bytes(pools)]
        latent_sources = Counter()
        for move in route.moves(SOURCE, TARGET):
            piece = route.pieces[move.piece]
            there = as_bytes(sources[move.source_rank])[piece.region][list(move.source_entries)]
            place = list(move.target_entries), slice(piece.offset, piece.offset + piece.length)
            as_bytes(pools)[piece.region][place] = there[:, move.source_offset :][:, : piece.length]
            np.add.at(writes[piece.region], place, 1)
            latent_sources[move.source_rank] += len(there) * (piece.region == 1)
        for (field, pool), values, count in zip(pools.tensors.items(), wholes, writes, strict=True):
            there, here = (
                list(e.pages) if field.group.kind == "kv" else [e.slot] for e in (SOURCE, TARGET)
            )
            assert (count[here] == 1).all()
            assert count.sum() == count[here].size
            assert torch.equal(pool[here], share_of(values, field)[there])
        assert max(latent_sources.values()) == -(-len(SOURCE.pages) // len(sources))
