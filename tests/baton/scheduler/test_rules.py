"""The scheduler's behaviour, a rule at a time."""

import pytest

from baton.scheduler.admission import MAX_OVERTAKES
from baton.scheduler.events import (
    Abort,
    Finish,
    LeaseEnded,
    StepCompleted,
    TokensProduced,
    TransferDone,
)
from baton.scheduler.plan import Extent, Publish, Receive, RowKind, can_replay, fix_offset, row_kind
from baton.scheduler.scheduler import InvalidTransition, Refused
from tests.support.scheduling import complete, gauges, lengths, make, preempt, step


class TestLifeCycle:
    def test_an_idle_plan_is_empty(self):
        plan = make().plan()
        assert (plan.rows, plan.operations) == ([], [])

    def test_state_advances_when_a_step_is_planned(self):
        scheduler = make({"a": 8})
        assert gauges(scheduler) == (1, 0, 0)
        assert [row.kind for row in scheduler.plan().rows] == [RowKind.PREFILL]
        assert gauges(scheduler) == (0, 1, 0)
        assert [row.kind for row in scheduler.plan().rows] == [RowKind.DECODE]
        assert gauges(scheduler) == (0, 0, 1)

    def test_planning_does_not_wait_for_results(self):
        scheduler = make({"a": 8})
        assert [scheduler.plan().rows[0].offset for _ in range(4)] == [0, 8, 9, 10]

    def test_length_is_the_prompt_and_reported_output(self):
        scheduler = make({"a": 20}, token_budget=8)
        for _ in range(3):
            scheduler.plan()
            assert scheduler.length("a") == 20
        scheduler.report(TokensProduced("a", (1,)))
        assert (scheduler.length("a"), scheduler.length("b")) == (21, None)
        assert gauges(scheduler) == (0, 1, 0)

    def test_finish_acts_at_once_and_leaves_others_alone(self):
        scheduler = make({"a": 8, "b": 8})
        scheduler.plan()
        scheduler.report(Finish("a"))
        assert lengths(scheduler.plan()) == [("b", 1)]
        assert (scheduler.length("a"), scheduler.length("b")) == (None, 8)

    def test_pages_and_slot_outlive_a_finish_until_the_step_has_completed(self):
        scheduler = make({"a": 8}, slots=3)
        first, second = scheduler.plan(), scheduler.plan()
        scheduler.report(TokensProduced("a", (1,)), Finish("a"), StepCompleted(first.step))
        assert (scheduler.gauges().pages_in_use, scheduler.gauges().slots_in_use) == (1, 1)
        complete(scheduler, second)
        assert (scheduler.gauges().pages_in_use, scheduler.gauges().slots_in_use) == (0, 0)

    def test_no_row_is_planned_past_the_longest_length(self):
        scheduler = make()
        scheduler.submit("a", range(8), max_length=10)
        assert [len(scheduler.plan().rows) for _ in range(3)] == [1, 1, 0]

    @pytest.mark.parametrize(
        ("plans", "event", "state"),
        [
            (0, Finish("a"), "Waiting"),
            (1, TokensProduced("a", (1,)), "Prefilling"),
            (2, TransferDone("a", True), "Prefilled"),
            (3, TransferDone("a", True), "Decoding"),
            (3, LeaseEnded("a"), "Decoding"),
        ],
    )
    def test_an_illegal_event_names_itself_and_the_state(self, plans, event, state):
        scheduler = make({"a": 16}, token_budget=8)
        for _ in range(plans):
            scheduler.plan()
        with pytest.raises(InvalidTransition, match=f"{type(event).__name__}.*{state}"):
            scheduler.report(event)

    @pytest.mark.parametrize("plans", range(4))
    def test_abort_is_legal_everywhere(self, plans):
        scheduler = make({"a": 16}, token_budget=8)
        planned = [scheduler.plan() for _ in range(plans)]
        scheduler.report(Abort("a"))
        for plan in planned:
            complete(scheduler, plan)
        assert (scheduler.plan().rows, scheduler.gauges().pages_in_use) == ([], 0)

    def test_late_events_are_ignored(self):
        scheduler = make({"a": 4})
        scheduler.report(Finish("x"), TokensProduced("x", (1,)), Abort("x"), LeaseEnded("x"))
        assert gauges(scheduler) == (1, 0, 0)

    @pytest.mark.parametrize(
        ("request_id", "length", "longest", "reason"),
        [
            ("b", 0, None, "no token to compute"),
            ("a", 4, None, "already"),
            ("b", 33, None, "needs 3 pages"),
            ("b", 4, 34, "needs 3 pages"),
            ("b", 4, 4, "no token to generate"),
        ],
    )
    def test_submit_refuses(self, request_id, length, longest, reason):
        scheduler = make({"a": 4}, pages=3)
        with pytest.raises(Refused, match=reason):
            scheduler.submit(request_id, range(length), longest)
        assert gauges(scheduler) == (1, 0, 0)

    def test_a_request_may_fill_the_pool(self):
        scheduler = make(pages=3)
        scheduler.submit("a", range(4), max_length=33)
        while step(scheduler).rows:
            pass
        assert (scheduler.length("a"), scheduler.gauges().preemptions) == (33, 0)


class TestWhoGetsIn:
    def test_running_requests_are_limited(self):
        scheduler = make(dict.fromkeys("abcde", 4), max_rows=2)
        assert lengths(scheduler.plan()) == [("a", 4), ("b", 4)]
        assert lengths(scheduler.plan()) == [("a", 1), ("b", 1)]
        assert gauges(scheduler) == (3, 0, 2)
        scheduler.report(Finish("a"))
        assert lengths(scheduler.plan()) == [("b", 1), ("c", 4)]

    def test_slots_limit_running_requests_too(self):
        assert [row.slot for row in make(dict.fromkeys("abc", 4), slots=3).plan().rows] == [1, 2]

    def test_a_prompt_is_chunked_by_the_budget(self):
        scheduler = make({"a": 20}, token_budget=8)
        rows = [scheduler.plan().rows[0] for _ in range(4)]
        assert [(row.offset, row.length) for row in rows] == [(0, 8), (8, 8), (16, 4), (20, 1)]
        assert [row.produces for row in rows] == [0, 0, 1, 1]

    def test_a_decode_row_spends_its_width(self):
        scheduler = make({"a": 2, "b": 2, "c": 2}, token_budget=9, width=4)
        scheduler.plan()
        assert lengths(scheduler.plan()) == [("a", 4), ("b", 4)]

    def test_a_started_prefill_goes_first(self):
        scheduler = make({"a": 10}, token_budget=5)
        scheduler.plan()
        scheduler.submit("b", range(3))
        assert lengths(scheduler.plan()) == [("a", 5)]

    def test_without_mixing_prefills_go_first_and_alone(self):
        scheduler = make({"a": 4}, token_budget=16, mixing=False)
        scheduler.plan()
        scheduler.submit("b", range(32))
        plans = [lengths(scheduler.plan()) for _ in range(3)]
        assert plans == [[("b", 16)], [("b", 16)], [("a", 1), ("b", 1)]]

    def test_with_mixing_decodes_take_budget_first(self):
        scheduler = make({"a": 4}, token_budget=16)
        scheduler.plan()
        scheduler.submit("b", range(32))
        plan = scheduler.plan()
        assert lengths(plan) == [("a", 1), ("b", 15)]
        assert [len(row.new_pages) for row in plan.rows] == [0, 1]

    def test_ties_go_by_arrival(self):
        assert lengths(make({"z": 4, "a": 4}, max_rows=1).plan()) == [("z", 4)]

    def test_overtaking_is_bounded(self):
        scheduler = make({"running": 40, "large": 130}, pages=11)
        scheduler.plan()
        overtakes = 0
        for index in range(3 * MAX_OVERTAKES):
            scheduler.submit(f"small{index}", [1])
            if (f"small{index}", 1) in lengths(plan := scheduler.plan()):
                overtakes += 1
                scheduler.report(Finish(f"small{index}"), StepCompleted(plan.step))
        assert overtakes == MAX_OVERTAKES
        scheduler.report(Finish("running"), StepCompleted(plan.step))
        assert lengths(scheduler.plan())[0] == ("large", 130)

    def test_a_prefill_worker_starts_much_shorter_prompts_first(self):
        prompts = {"long": 150, "longish": 100, "short": 10, "shorter": 8, "last": 150}
        plan = make(prompts, prefill_only=True).plan()
        assert plan.admitted == ["short", "shorter", "long", "longish", "last"]

    def test_a_long_prompt_gives_way_only_so_often(self):
        short = [f"short{index}" for index in range(MAX_OVERTAKES + 2)]
        scheduler = make({"long": 150} | dict.fromkeys(short, 5), prefill_only=True, max_rows=20)
        assert scheduler.plan().admitted == [*short[:-2], "long", *short[-2:]]

    def test_a_cached_prefix_doesnt_count_as_length(self):
        scheduler = make({"turn": 200}, prefill_only=True, prefix_caching=True)
        step(scheduler)
        scheduler.submit("other", range(1, 100))
        scheduler.submit("next turn", range(210))
        assert scheduler.plan().admitted == ["next turn", "other"]


class TestRows:
    def test_chunks_carry_their_tokens_and_successors(self):
        scheduler = make({"a": 15}, token_budget=5)
        rows = [scheduler.plan().rows[0] for _ in range(3)]
        assert [row.tokens for row in rows] == [list(range(at, at + 5)) for at in (0, 5, 10)]
        assert [row.successors for row in rows] == [
            [1, 2, 3, 4, 5],
            [6, 7, 8, 9, 10],
            [11, 12, 13, 14],
        ]

    def test_a_decode_row_carries_no_token(self):
        scheduler = make({"a": 4})
        step(scheduler)
        assert [scheduler.plan().rows[0].tokens for _ in range(2)] == [None, None]

    @pytest.mark.parametrize(
        ("width", "offset", "length", "known", "kind"),
        [
            (1, 0, 1, 1, RowKind.PREFILL),
            (1, 0, 1, 9, RowKind.PREFILL),
            (1, 4, 1, 9, RowKind.SHORT_EXTEND),
            (1, 8, 1, 9, RowKind.SHORT_EXTEND),
            (1, 4, 2, 9, RowKind.LONG_EXTEND),
            (1, 9, 1, 9, RowKind.DECODE),
            (4, 5, 4, 9, RowKind.SHORT_EXTEND),
            (4, 9, 4, 9, RowKind.DECODE),
        ],
    )
    def test_kinds(self, width, offset, length, known, kind):
        assert row_kind(offset, length, known, width) is kind

    def test_a_batch_is_laid_out_by_kind(self):
        scheduler = make({"decode": 2, "long": 20}, token_budget=16)
        scheduler.submit("short", range(9), receive=True)
        scheduler.plan()
        scheduler.submit("new", range(3))
        scheduler.report(TransferDone("short", True))
        rows = scheduler.plan().rows
        assert [row.request_id for row in rows] == ["decode", "short", "long", "new"]
        assert [row.kind for row in rows] == list(RowKind)

    def test_a_first_token_or_a_real_chunk_never_replays(self):
        assert not can_replay(make({"a": 1}).plan().rows, width=1)
        scheduler = make({"a": 8}, token_budget=4, width=4)
        scheduler.plan()
        chunk, verify = scheduler.plan().rows, scheduler.plan().rows
        assert (chunk[0].kind, chunk[0].known, verify[0].known) == (RowKind.SHORT_EXTEND, 4, 1)
        assert (can_replay(chunk, width=4), can_replay(verify, width=4)) == (False, True)


class TestPages:
    def test_pages_fill_in_turn_and_scratch_is_kept_back(self):
        scheduler = make({"a": 3}, page_size=2, pages=4)
        assert [scheduler.plan().rows[0].new_pages for _ in range(4)] == [[1, 2], [], [3], []]

    def test_rejected_drafts_come_back(self):
        scheduler = make({"a": 8}, width=4)
        step(scheduler)
        first, second = scheduler.plan(), scheduler.plan()
        assert [first.rows[0].offset, second.rows[0].offset] == [8, 12]
        assert [first.rows[0].tentative, second.rows[0].tentative] == [False, True]
        scheduler.report(TokensProduced("a", (1,)), TokensProduced("a", (2, 3)))
        assert scheduler.plan().rows[0].offset == 11

    def test_a_row_after_drafts_reserves_nothing_past_its_requests_end(self):
        scheduler = make(page_size=1, pages=1 + 14, width=4)
        scheduler.submit("a", range(8), 12)
        step(scheduler)
        scheduler.plan()
        (row,) = scheduler.plan().rows
        assert (row.offset, row.held_pages, scheduler.gauges().preemptions) == (10, 14, 0)
        assert [fix_offset(row, offset).offset for offset in (9, 10)] == [9, 10]
        assert fix_offset(row, 11) is None


class TestMemoryPressure:
    def test_a_victim_keeps_its_last_token_and_is_recomputed(self):
        scheduler = make(page_size=2, pages=3)
        scheduler.submit("a", [10, 11])
        step(scheduler)
        in_flight = scheduler.plan()
        preempt(scheduler)
        assert scheduler.plan().rows == []
        assert (gauges(scheduler), scheduler.gauges().pages_in_use) == ((1, 0, 0), 2)
        complete(scheduler, in_flight, token=43)
        (row,) = scheduler.plan().rows
        assert (row.offset, row.tokens, row.produces) == (0, [10, 11, 42, 43], 1)

    def test_a_victim_can_end_with_its_last_token(self):
        scheduler = make({"a": 2}, page_size=2, pages=3)
        step(scheduler)
        in_flight = scheduler.plan()
        preempt(scheduler)
        scheduler.plan()
        scheduler.report(TokensProduced("a", (2,)), Finish("a"), StepCompleted(in_flight.step))
        assert (scheduler.plan().rows, scheduler.gauges().pages_in_use) == ([], 0)

    def test_one_missing_page_costs_one_victim(self):
        scheduler = make(dict.fromkeys("abcd", 8), page_size=4, pages=12)
        assert len(scheduler.plan().rows) == 4
        for _ in range(10):  # Nothing completes, so the victim's pages are long in coming.
            plan = scheduler.plan()
        assert scheduler.gauges().preemptions == 1
        scheduler.report(StepCompleted(plan.step - 1))
        assert lengths(scheduler.plan()) == [("a", 1), ("b", 1)]  # Each took one of d's pages.
        assert scheduler.gauges().preemptions == 1

    def test_half_done_prompts_cannot_deadlock(self):
        scheduler = make({"a": 12, "b": 12}, page_size=4, pages=5, token_budget=5)
        assert [lengths(step(scheduler)) for _ in range(3)] == [[("a", 5)], [("a", 5)], [("a", 2)]]
        scheduler.report(Finish("a"))
        assert lengths(step(scheduler)) == [("b", 5)]


class TestPrefillRole:
    def test_it_stops_one_token_short_and_holds_the_cache(self):
        scheduler = make({"a": 17}, prefill_only=True, token_budget=10, slots=2)
        first, last = scheduler.plan(), scheduler.plan()
        assert [(row.length, row.produces) for row in first.rows + last.rows] == [(10, 0), (6, 0)]
        assert last.rows[0].successors[-1] == 16
        complete(scheduler, first)
        assert scheduler.plan().operations == []
        complete(scheduler, last)
        plan = scheduler.plan()
        assert (plan.rows, plan.operations) == ([], [Publish("a", Extent(16, (1,), 1))])
        assert (scheduler.length("a"), scheduler.gauges().pages_in_use) == (17, 1)
        scheduler.report(LeaseEnded("a"))
        assert (scheduler.gauges().pages_in_use, scheduler.gauges().slots_in_use) == (0, 0)

    def test_a_held_cache_outlasts_pressure_and_an_abort(self):
        scheduler = make({"a": 33}, prefill_only=True, pages=3)
        step(scheduler)
        scheduler.submit("b", range(2))
        scheduler.report(Abort("a"))
        assert (scheduler.plan().rows, scheduler.gauges().pages_in_use) == ([], 2)
        scheduler.report(LeaseEnded("a"))
        assert lengths(scheduler.plan()) == [("b", 1)]

    def test_it_refuses_a_one_token_prompt(self):
        with pytest.raises(Refused):
            make({"a": 1}, prefill_only=True)


class TestDecodeRole:
    def receiving(self, **changes):
        scheduler = make(slots=3, **changes)
        scheduler.submit("a", range(100, 117), receive=True)
        plan = scheduler.plan()
        assert (plan.rows, plan.operations) == ([], [Receive("a", Extent(16, (1,), 1))])
        return scheduler

    def test_it_resumes_from_the_last_token_in_the_graph(self):
        scheduler = self.receiving()
        assert scheduler.plan().rows == []
        scheduler.report(TransferDone("a", True))
        (row,) = scheduler.plan().rows
        assert (row.kind, row.offset, row.tokens) == (RowKind.SHORT_EXTEND, 16, [116])
        assert (row.new_pages, row.produces, can_replay([row], width=1)) == ([1, 2], 1, True)
        (row,) = scheduler.plan().rows
        assert (row.kind, row.offset, row.tokens) == (RowKind.DECODE, 17, None)

    def test_a_request_is_to_start_from_its_transfers_end_until_it_is_planned(self):
        scheduler = self.receiving()
        assert not scheduler.has_request_to_start
        scheduler.report(TransferDone("a", True))
        assert scheduler.has_request_to_start
        scheduler.plan()
        assert not scheduler.has_request_to_start

    def test_reserving_takes_no_budget(self):
        scheduler = make({"local": 8}, token_budget=8)
        scheduler.submit("a", range(100), receive=True)
        plan = scheduler.plan()
        assert (lengths(plan), len(plan.operations)) == ([("local", 8)], 1)

    def test_a_failed_transfer_is_computed_here(self):
        scheduler = self.receiving()
        scheduler.report(TransferDone("a", False))
        assert gauges(scheduler) == (1, 0, 0)
        plan = scheduler.plan()
        assert (lengths(plan), plan.operations) == ([("a", 17)], [])

    def test_a_one_token_prompt_is_not_received(self):
        scheduler = make()
        scheduler.submit("a", [7], receive=True)
        assert [row.kind for row in scheduler.plan().rows] == [RowKind.PREFILL]

    @pytest.mark.parametrize("success", [True, False])
    def test_an_abort_waits_for_the_transfer(self, success):
        scheduler = self.receiving()
        scheduler.report(Abort("a"))
        assert scheduler.gauges().pages_in_use == 2
        scheduler.report(TransferDone("a", success))
        assert (scheduler.plan().rows, scheduler.gauges().pages_in_use) == ([], 0)

    def test_a_receiving_request_is_never_a_victim(self):
        scheduler = make({"old": 2}, page_size=2, pages=5)
        scheduler.submit("young", range(4), receive=True)
        assert [len(step(scheduler).rows) for _ in range(5)] == [1, 1, 1, 0, 0]
        assert (scheduler.gauges().receiving, scheduler.gauges().preemptions) == (1, 0)
