"""Faults in the middle of a hand-off."""

import itertools
import signal
import threading
import time

import grpc
import openai
import pytest

from baton.v1 import inference_pb2, inference_pb2_grpc
from tests.faults import host
from tests.faults.rig import GREEDY, SETTINGS, new_prompt
from tests.router.cluster import MODEL, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

LEASES, PAGES = "baton_leases_held", "baton_pages_in_use"
FAILURES, MOVED = "baton_kv_transfer_failures_total", "baton_kv_transfer_bytes_total"


def begin(rig, prompt):
    """A call that can be cancelled before its first token."""
    sampling = dict(max_tokens=300, ignore_eos=True)
    request = inference_pb2.GenerateRequest(token_ids=prompt, sampling=sampling)
    return inference_pb2_grpc.InferenceStub(rig.channel).Generate(request)


@pytest.fixture
def shorten_leases():
    changed = []

    def shorten(worker, seconds):
        changed.append(worker)
        worker.call(host.set_lease_seconds, seconds)

    yield shorten
    for worker in changed:
        worker.call(host.set_lease_seconds, 600)


@pytest.mark.sampled("recurrent")
def test_bytes_that_arrive_after_a_cancel_harm_nobody(rig):
    prefill, decode = rig.use_workers("prefill", "decode")
    rig.exact()
    decode.call(host.signal_at_next_read, prefill.pid, signal.SIGSTOP)
    cancelled = begin(rig, new_prompt(49))  # Whole pages, so that one read has it all.
    wait_until(lambda: prefill.paused)
    cancelled.cancel()
    wait_until(lambda: not decode.call(host.requests))
    kept = decode.total(PAGES)

    rig.list(decode)
    prompt = new_prompt(49)
    stream = rig.client.stream(prompt, max_tokens=200, **GREEDY)
    first = next(stream)
    prefill.resume()
    rig.check(prompt, [first, *stream])
    assert kept or rig.platform.transports != "tcp"


@pytest.mark.sampled("mla")
def test_a_reader_that_outslept_its_lease_uses_no_foreign_pages(rig, pool, shorten_leases):
    prefill, sleeper, other = rig.use_workers("prefill", "decode", "decode")
    rig.list(prefill, sleeper)
    shorten_leases(prefill, 1)
    failures = sleeper.total(FAILURES)
    sleeper.call(host.signal_at_next_read, sleeper.pid, signal.SIGSTOP)
    request = pool.submit(rig.exact, new_prompt(49))
    wait_until(lambda: sleeper.paused)
    waking = time.monotonic() + 3
    wait_until(lambda: not prefill.total(LEASES))

    rig.list(prefill, sleeper, other)
    shorten_leases(prefill, 600)
    computed = prefill.computed()
    for _ in range(SETTINGS["num_state_slots"]):
        rig.ask(new_prompt(200), 1)
    assert prefill.computed() - computed > 16 * SETTINGS["num_blocks"]
    time.sleep(max(0, waking - time.monotonic()))
    sleeper.resume()
    request.result()
    assert sleeper.total(FAILURES) == failures + 1


@pytest.mark.sampled("mla")
def test_a_cache_whose_source_died_after_the_read_is_not_used(rig):
    prefill, decode = rig.use_workers("prefill", "decode")
    failures = decode.total(FAILURES)
    decode.call(host.kill_after_next_read, prefill.pid)
    rig.exact()
    prefill.kill()  # It is dead, and this waits for its exit.
    assert decode.total(FAILURES) == failures + 1
    assert rig.retries("handoff") == 1


def test_a_lease_that_is_renewed_keeps_no_other_alive(rig, pool, shorten_leases):
    prefill, slow, sleeper = rig.use_workers("prefill", "decode", "decode")
    rig.list(prefill, slow)
    shorten_leases(prefill, 2)
    slow.call(host.hold_next_read)
    renewed = pool.submit(rig.exact, new_prompt(49))
    wait_until(lambda: prefill.total(LEASES))

    rig.list(prefill, slow, sleeper)
    sleeper.call(host.signal_at_next_read, sleeper.pid, signal.SIGSTOP)
    lapsed = pool.submit(rig.exact, new_prompt(97))
    wait_until(lambda: sleeper.paused)
    wait_until(lambda: (prefill.total(LEASES), prefill.total(PAGES)) == (1, 3))
    slow.call(host.let_read_go)
    renewed.result()
    assert rig.retries("handoff") == 0
    sleeper.resume()
    lapsed.result()
    assert rig.retries("handoff") == 1, rig.router.fleet.retries


def test_cancels_at_every_stage_leave_nothing_behind(rig):
    prefill, decode = rig.use_workers("prefill", "decode")
    for killed in (False, True):
        started = time.monotonic()
        rig.ask(new_prompt(100), 1)
        first_token_seconds = min(time.monotonic() - started, 0.1)
        if killed:
            decode.call(host.hold_next_read)  # So that the kill finds a transfer under way.
        for step in range(100):
            call = begin(rig, new_prompt(100))
            time.sleep(first_token_seconds * step / 70)
            if killed and step == 50:
                prefill.kill()
                decode.call(host.let_read_go)
            call.cancel()
        rig.until_idle()
    rig.exact()


@pytest.mark.parametrize("fault", ["killed", "cut off"])
@pytest.mark.sampled("mla-cut off|recurrent")
def test_losing_prefill_under_load_costs_no_token_and_transfers_resume(rig, pool, fault):
    prefill, decode = rig.use_workers("prefill", "decode")
    answers = []
    over = threading.Event()

    def keep_asking():
        while not over.is_set():
            answers.append((prompt := new_prompt(70), rig.ask(prompt)))

    def after_more_answers():
        wanted = len(answers) + 4
        wait_until(lambda: len(answers) >= wanted or any(client.done() for client in clients))

    clients = [pool.submit(keep_asking) for _ in range(4)]
    try:
        after_more_answers()
        if fault == "killed":
            decode.call(host.signal_at_next_read, prefill.pid, signal.SIGKILL)
        else:
            decode.call(host.hold_next_read)
            wait_until(lambda: prefill.total(LEASES) == 4)
            prefill.call(host.cut_connections)
            decode.call(host.let_read_go)
        wait_until(lambda: len(rig.workers()) == 1)
        after_more_answers()
    finally:
        over.set()
    for client in clients:
        client.result()
    for prompt, answer in answers:
        rig.check(prompt, [answer])
    assert rig.retries("handoff") > 0

    rig.use_workers("prefill", "decode")
    for tries in itertools.count(1):  # The first may find that the old connection is gone.
        computed = decode.computed()
        moved = decode.total(MOVED)
        rig.exact()
        if decode.computed() == computed + 1 and decode.total(MOVED) > moved:
            break
        assert fault == "cut off"
        assert tries < 2


def test_a_deadline_that_passes_during_a_transfer_is_an_error(rig):
    _, decode = rig.use_workers("prefill", "decode")
    decode.call(host.hold_next_read)
    stream = rig.client.stream(new_prompt(), max_tokens=4, timeout=2)
    with pytest.raises(grpc.RpcError) as caught:
        next(stream)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: not decode.call(host.requests))
    assert decode.total(PAGES) > 0
    decode.call(host.let_read_go)
    rig.exact()


@pytest.mark.parametrize("reader", ["decode", "prefill"])
@pytest.mark.sampled("mla-decode|tcp-prefill")
def test_a_read_that_never_ends_holds_up_no_request(rig, reader):
    """Both workers still answer the router. Prefill reads a follow-up turn's history."""
    rig.use_workers(*{"prefill", "decode"} - {reader})
    stuck = rig.add(reader, hang_seconds=1)
    prompt = new_prompt()
    prompt += [*rig.ask(prompt, 40).token_ids, *new_prompt()]
    stuck.call(host.hold_next_read)
    rig.exact(prompt)
    assert rig.retries("handoff") == 1
    assert stuck.total(PAGES) > 0
    stuck.call(host.let_read_go)


def test_prompts_up_to_the_limit_are_served_and_a_longer_one_is_refused(rig):
    prefill, _ = rig.use_workers("prefill", "decode")
    limit = SETTINGS["max_model_len"] - 1
    computed = prefill.computed()
    rig.exact(new_prompt(limit - 1), 2)
    rig.exact(new_prompt(limit), 1)
    with pytest.raises(openai.BadRequestError, match="no room for output"):
        rig.openai.completions.create(model=MODEL, prompt=new_prompt(limit + 1), stream=True)
    assert prefill.computed() - computed == (limit - 2) + (limit - 1)


@pytest.mark.sampled("recurrent")
def test_a_dead_peers_link_is_closed_but_not_under_a_read(rig, pool):
    idle, busy = rig.use_workers("prefill", "prefill")
    decode = rig.add("decode", max_num_seqs=2)  # A new one has no other links.
    for prefill in (idle, busy):
        rig.list(prefill, decode)
        rig.exact()
    wait_until(lambda: decode.call(host.peers) == ({idle.name, busy.name},) * 2)
    idle.kill()
    wait_until(lambda: decode.call(host.peers) == ({busy.name},) * 2)

    decode.call(host.hold_next_read)
    request = pool.submit(rig.exact)
    wait_until(lambda: decode.call(host.is_reading))
    busy.kill()
    time.sleep(1)
    assert decode.call(host.peers) == ({busy.name},) * 2
    decode.call(host.let_read_go)
    request.result()
    wait_until(lambda: decode.call(host.peers) == (set(), set()))
