"""The rules for the prefix cache, the host tier and retraction."""

import pytest

from baton.scheduler.cache import Cache, Hit
from baton.scheduler.events import (
    Abort,
    Finish,
    OffloadDone,
    StepCompleted,
    TokensProduced,
    TransferDone,
)
from baton.scheduler.keys import PageHashes
from baton.scheduler.plan import Copy, Extent, Load, Offload, Publish, Receive, fix_offset
from tests.support.scheduling import complete, lengths, make, preempt, step

TIERED = dict(page_size=2, host_pages=16, host_slots=4, prefix_caching=True)


def serve(scheduler, request_id, prompt, **options):
    """To its first token. Returns its rows' (offset, length)."""
    scheduler.submit(request_id, prompt, len(prompt) + 1, **options)
    rows = []
    while (plan := step(scheduler)).rows:
        rows += [(row.offset, row.length) for row in plan.rows]
    scheduler.report(Finish(request_id))
    return rows


def test_a_key_covers_the_salt_and_every_earlier_token():
    def keys(tokens, salt=b""):
        return PageHashes(salt, 2).extend(tokens, len(tokens))

    assert keys([1, 2, 3, 4, 5])[:1] == keys([1, 2, 9])
    assert len({*keys([1, 2, 3, 4]), *keys([0, 2, 3, 4]), *keys([1, 2, 3, 4], b"x")}) == 6


class TestHits:
    def test_a_hit_never_covers_the_last_token(self):
        scheduler = make(prefix_caching=True)
        assert [serve(scheduler, name, range(32)) for name in "ab"] == [[(0, 32)], [(16, 16)]]
        assert serve(scheduler, "c", range(33)) == [(32, 1)]

    def test_a_cold_request_takes_no_hit_but_leaves_one(self):
        scheduler = make(prefix_caching=True)
        assert [serve(scheduler, name, range(20), cold=True) for name in "ab"] == [[(0, 20)]] * 2
        assert serve(scheduler, "c", range(20)) == [(16, 4)]

    def test_the_longest_unused_pages_go_first_and_a_prefix_from_its_end(self):
        scheduler = make(prefix_caching=True, page_size=2, pages=7)
        old, recent = [1] * 5, [2] * 5
        for index, prompt in enumerate([recent, old, recent, [3] * 5]):
            serve(scheduler, str(index), prompt)
        assert serve(scheduler, "recent", recent) == [(4, 1)]
        assert serve(scheduler, "old", old) == [(2, 3)]

    def test_chunks_are_cut_for_checkpoints_only_where_they_are_kept(self):
        assert serve(make(slots=9), "a", range(40)) == [(0, 40)]
        scheduler = make(slots=9, prefix_caching=True)
        assert serve(scheduler, "a", range(70)) == [(0, 64), (64, 6)]
        branch = [*range(35), *range(20)]
        assert serve(scheduler, "b", branch) == [(0, 32), (32, 16), (48, 7)]
        assert serve(scheduler, "c", range(40)) == [(32, 8)]

    def test_only_the_latest_checkpoint_of_an_output_is_kept(self):
        scheduler = make({"a": 1}, page_size=2, slots=9, prefix_caching=True)
        for _ in range(7):
            step(scheduler)
        keys = PageHashes(b"", 2).extend([0, *[42] * 7], 6)
        assert list(scheduler.cache_changes(everything=True).checkpoints) == keys[2:]

    def test_a_step_past_the_end_leaves_no_checkpoint(self):
        scheduler = make({"a": 1}, page_size=2, slots=9, prefix_caching=True)
        first, overrun = scheduler.plan(), scheduler.plan()
        assert len(overrun.after) == 1
        complete(scheduler, first)
        scheduler.report(Finish("a"))
        complete(scheduler, overrun)
        assert scheduler.cache_changes().checkpoints == {}

    @pytest.mark.parametrize(("accepted", "produces"), [(0, 2), (1, 1), (2, 4)])
    def test_the_checkpoint_is_that_of_the_step_that_fills_the_page(self, accepted, produces):
        scheduler = make({"a": 13}, slots=9, prefix_caching=True, width=4)
        step(scheduler)
        first, second = scheduler.plan(), scheduler.plan()
        assert fix_offset(second.rows[0], 14 + accepted).produces == produces
        scheduler.report(TokensProduced("a", (42,) * (1 + accepted)), StepCompleted(first.step))
        if accepted < 2:
            scheduler.report(TokensProduced("a", (42,) * produces))
        scheduler.report(Finish("a"), StepCompleted(second.step))
        (taken,) = second.after if accepted < 2 else first.after
        scheduler.submit("b", [*range(13), *[42] * 9])
        assert [copy.source for copy in scheduler.plan().before] == [taken.target]

    def test_a_step_after_drafts_that_filled_the_page_leaves_no_checkpoint(self):
        scheduler = make({"a": 13}, slots=3, prefix_caching=True, width=4)
        step(scheduler)
        held = scheduler._state.slots.take(1)
        first = scheduler.plan()
        scheduler._state.slots.release(held)
        overrun = scheduler.plan()
        assert (len(first.after), len(overrun.after)) == (0, 1)
        scheduler.report(TokensProduced("a", (42,) * 3), Finish("a"), StepCompleted(first.step))
        scheduler.report(StepCompleted(overrun.step))
        assert scheduler.cache_changes().checkpoints == {}

    def test_a_tainted_request_leaves_nothing(self):
        scheduler = make({"a": 40}, prefix_caching=True)
        step(scheduler)
        scheduler.report(Abort("a", tainted=True))
        assert serve(scheduler, "b", range(40)) == [(0, 40)]

    def test_nor_does_a_tainted_fork(self):
        scheduler = make({"leader": 10}, prefix_caching=True)
        scheduler.submit("fork", range(10), fork_of="leader")
        for _ in range(3):
            step(scheduler)
        scheduler.report(Abort("leader", tainted=True), Abort("fork", tainted=True))
        assert serve(scheduler, "b", range(10)) == [(0, 10)]

    def test_a_request_that_does_not_fit_is_not_looked_up_at_every_step(self, monkeypatch):
        scheduler = make({"running": 40, "large": 150}, pages=11)
        lookups = []
        monkeypatch.setattr(Cache, "match", lambda *args, **_: lookups.append(args) or Hit())
        for _ in range(50):
            step(scheduler)
        assert len(lookups) == 2
        scheduler.report(Finish("running"))
        assert lengths(step(scheduler)) == [("large", 150)]

    def test_a_fork_shares_full_pages_and_copies_the_rest(self):
        scheduler = make({"leader": 20}, slots=9)
        scheduler.submit("fork", range(20), fork_of="leader")
        assert lengths(step(scheduler)) == [("leader", 19)]
        assert step(scheduler).before == [Copy("kv", 2, 3), Copy("state", 1, 2)]
        plan = step(scheduler)
        assert plan.before == [Copy("kv", 3, 4), Copy("state", 2, 3)]
        assert [(row.offset, row.new_pages) for row in plan.rows] == [(20, []), (19, [1, 4])]


class TestTransfers:
    def test_each_completed_chunk_is_published(self):
        scheduler = make({"a": 41}, prefill_only=True, token_budget=20, slots=2)
        step(scheduler)
        assert step(scheduler).operations == [Publish("a", Extent(16, (1,), None), partial=True)]
        assert step(scheduler).operations == [Publish("a", Extent(40, (1, 2, 3), 1))]

    def test_a_receiver_keeps_and_offers_what_it_has_and_caches_the_rest_once_confirmed(self):
        scheduler = make(slots=9, prefix_caching=True)
        serve(scheduler, "a", range(20))
        scheduler.cache_changes()
        scheduler.submit("b", range(50), receive=True)
        (receive,) = scheduler.plan().operations
        assert receive == Receive("b", Extent(49, (1, 2, 3, 4), 1), 1, offer=Extent(16, (1,), 2))
        assert scheduler.cache_changes().pages == {}
        scheduler.report(TransferDone("b", True))
        assert list(scheduler.cache_changes().pages.values()) == [True, True]

    def test_streams_keep_pages_to_decode_while_a_long_prompt_is_prefilled(self):
        for length, reserved in [(193 * 16, False), (180 * 16, True)]:
            scheduler = make({"a": 20, "b": 20}, pages=201)
            step(scheduler)
            scheduler.submit("long", range(length), receive=True)
            assert bool(step(scheduler).operations) == reserved
            assert all(len(step(scheduler).rows) == 2 for _ in range(length // 32))


class TestHostTier:
    def decoding(self, **changes):
        scheduler = make(**TIERED | changes)
        scheduler.submit("a", [10, 11])
        step(scheduler)
        return scheduler, scheduler.plan()

    def test_a_finished_requests_full_pages_are_offloaded(self):
        scheduler, in_flight = self.decoding(pages=16)
        scheduler.report(Finish("a"))
        copies = [Copy("kv", 1, 1, to_host=True)]
        assert scheduler.plan().operations == [Offload("a", copies, retraction=False)]
        complete(scheduler, in_flight)
        assert (scheduler.length("a"), scheduler.gauges().pages_in_use) == (None, 2)
        scheduler.report(OffloadDone("a", True))
        assert (scheduler.gauges().pages_in_use, scheduler.gauges().host_pages) == (0, 1)

    def retracted(self, **changes):
        scheduler, in_flight = self.decoding(pages=3, slots=2, **changes)
        preempt(scheduler)
        operations = scheduler.plan().operations
        complete(scheduler, in_flight, token=43)
        return scheduler, operations

    def test_a_victim_takes_its_partial_page_and_state_and_resumes_with_its_last_token(self):
        scheduler, (offload,) = self.retracted()
        assert offload.retraction
        assert [(c.kind, c.source) for c in offload.copies] == [("kv", 1), ("kv", 2), ("state", 1)]
        assert (scheduler.plan().rows, scheduler.gauges().pages_in_use) == ([], 2)
        scheduler.report(OffloadDone("a", True))
        plan = scheduler.plan()
        assert [(row.offset, row.tokens) for row in plan.rows] == [(3, [43])]
        assert [copy.kind for copy in plan.before if copy.from_host] == ["kv", "state"]

    @pytest.mark.parametrize("host_pages", [1, 16])
    def test_with_no_host_pages_or_a_failed_offload_it_is_recomputed(self, host_pages):
        scheduler, operations = self.retracted(host_pages=host_pages)
        assert len(operations) == (host_pages == 16)
        scheduler.report(*[OffloadDone("a", False)] * len(operations))
        rows = [row for _ in range(2) for row in step(scheduler).rows]
        assert [token for row in rows for token in row.tokens] == [10, 11, 42, 43]

    def test_a_load_runs_beside_the_steps_of_others(self):
        scheduler = make(pages=5, **TIERED)
        for name, prompt in [("a", [1, 2, 3]), ("evictor", [4] * 8)]:
            serve(scheduler, name, prompt)
            scheduler.plan()
            scheduler.report(OffloadDone(name, True))
        scheduler.submit("other", [9])
        scheduler.submit("b", [1, 2, 3])
        plan = scheduler.plan()
        assert (lengths(plan), plan.before) == ([("other", 1)], [])
        assert [type(operation) for operation in plan.operations] == [Load]
        scheduler.report(TransferDone("b", True))
        assert [row.offset for row in scheduler.plan().rows] == [1, 2]
