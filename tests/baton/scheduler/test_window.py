"""Window pages: what a request holds, hands off and leaves for others."""

import pytest

from baton.scheduler.events import Finish, LeaseEnded, OffloadDone, TransferDone
from baton.scheduler.kinds import Window
from baton.scheduler.scheduler import Refused
from tests.support.scheduling import lengths, make, step

WINDOW = dict(window=Window(32, 16), window_pages=100)
SYSTEM = list(range(160))


def serve(scheduler, name, prompt, count=1):
    """Returns how many of its tokens were cached."""
    scheduler.submit(name, prompt, len(prompt) + count)
    while scheduler.length(name) < len(prompt) + count:
        step(scheduler)
    cached = scheduler.cached_tokens(name)
    scheduler.report(Finish(name))
    if scheduler.plan().operations:
        scheduler.report(OffloadDone(name, True))
    return cached


def test_only_the_full_layers_pages_grow():
    scheduler = make({"a": 300}, **WINDOW)
    held = []
    for _ in range(200):
        step(scheduler)
        held.append(scheduler.gauges().window_pages_in_use)
    assert (scheduler.gauges().pages_in_use, set(held)) == (32, {2, 3})


def test_a_chunk_is_as_long_as_the_window_pages_allow():
    scheduler = make({"a": 150}, **WINDOW | dict(window_pages=6))
    assert [lengths(step(scheduler)) for _ in range(3)] == [[("a", 80)], [("a", 48)], [("a", 22)]]


def test_a_chunk_leaves_a_page_for_a_stream():
    scheduler = make({"stream": 14}, **WINDOW | dict(window_pages=9))
    step(scheduler)
    scheduler.submit("long", range(900))
    assert all(("stream", 1) in lengths(step(scheduler)) for _ in range(60))
    assert scheduler.length("long") > 900


def test_a_pool_smaller_than_a_window_takes_only_what_fits():
    scheduler = make(**WINDOW | dict(window_pages=3))
    serve(scheduler, "a", range(30), 3)
    with pytest.raises(Refused, match="needs 3 window pages, and the pool has 2"):
        scheduler.submit("b", range(30), 40)


def test_short_requests_share_a_pool_until_they_outgrow_it():
    scheduler = make(dict.fromkeys("abc", 4), **WINDOW | dict(window_pages=5))
    assert len(step(scheduler).rows) == 3
    for _ in range(60):
        step(scheduler)
    assert (scheduler.running, scheduler.gauges().preemptions) == (1, 2)


def test_a_hand_off_has_the_window_alone_and_only_at_its_end():
    scheduler = make({"a": 100}, prefill_only=True, token_budget=64, **WINDOW)
    first, last = [each.extent for _ in range(3) for each in step(scheduler).operations]
    assert (len(first.pages), len(first.window_pages)) == (4, 0)
    assert (len(last.pages), len(last.window_pages)) == (7, 3)
    scheduler.report(LeaseEnded("a"))
    assert scheduler.gauges().window_pages_in_use == 0


def test_the_cached_part_of_a_window_is_not_received_again():
    scheduler = make(prefix_caching=True, **WINDOW)
    serve(scheduler, "a", [*SYSTEM, 1])
    scheduler.submit("b", SYSTEM + [2] * 20, receive=True)
    (receive,) = scheduler.plan().operations
    assert (receive.first_page, len(receive.extent.window_pages)) == (10, 2)
    assert (receive.offer.tokens, len(receive.offer.window_pages)) == (160, 2)
    scheduler.report(TransferDone("b", True))
    assert len(scheduler.plan().rows[0].new_window_pages) == 3


def test_the_windows_that_are_on_offer_leave_a_stream_its_pages():
    scheduler = make(prefix_caching=True, **WINDOW | dict(window_pages=23))
    turns = {str(n): [n] * 64 for n in range(5)}
    for name, prompt in turns.items():
        serve(scheduler, f"earlier {name}", [*prompt, 9])
    scheduler.submit("stream", [7] * 5)
    step(scheduler)
    for name, prompt in turns.items():
        scheduler.submit(name, prompt + [9] * 65, receive=True)
    plan = step(scheduler)
    assert any(receive.offer for receive in plan.operations)
    assert all(lengths(step(scheduler)) == [("stream", 1)] for _ in range(100))


def test_a_system_prompt_hits_while_the_pool_has_room():
    scheduler = make(prefix_caching=True, **WINDOW)
    assert [serve(scheduler, str(n), SYSTEM + [n] * 200) for n in range(2)] == [0, 160]


def test_long_prompts_dont_push_a_system_prompts_window_out():
    scheduler = make(prefix_caching=True, token_budget=32, **WINDOW | dict(window_pages=14))
    cached = [serve(scheduler, str(n), SYSTEM + [n] * 900) for n in range(8)]
    assert cached[2:] == [160] * 6


def test_the_host_keeps_the_windows_at_the_prompts_end_and_the_answers():
    tier = dict(host_pages=100, host_window_pages=8, prefix_caching=True)
    scheduler = make(**WINDOW | tier)
    serve(scheduler, "a", [*SYSTEM, 1], 100)
    for pool in scheduler._state.cache.device.values():
        for key in list(pool.ids):
            pool.forget(key)
    assert serve(scheduler, "without the answer", [*SYSTEM, 2]) == 160
    assert serve(scheduler, "with it", [*SYSTEM, 1, *[42] * 100]) == 256
