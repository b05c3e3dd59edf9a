"""Short ways to drive a scheduler with no engine."""

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import StepCompleted, TokensProduced
from baton.scheduler.scheduler import Scheduler


def make(prompts=None, **changes):
    config = dict(page_size=16, pages=1000, token_budget=512, max_rows=8)
    config |= dict(host_pages=0, prefix_caching=False, local_prefill_tokens=0)
    scheduler = Scheduler(SchedulerConfig(**config | changes))
    for request_id, length in (prompts or {}).items():
        scheduler.submit(request_id, range(length))
    return scheduler


def lengths(plan):
    return [(row.request_id, row.length) for row in plan.rows]


def gauges(scheduler):
    now = scheduler.gauges()
    return now.waiting, now.prefilling, now.decoding


def complete(scheduler, plan, token=42):
    for row in plan.rows:
        if row.produces:
            scheduler.report(TokensProduced(row.request_id, (token,)))
    if plan.has_step:
        scheduler.report(StepCompleted(plan.step))
    return plan


def step(scheduler):
    return complete(scheduler, scheduler.plan())


def preempt(scheduler):
    """Its only running request, as if an older one needed the pages."""
    (victim,) = scheduler._state.running
    scheduler._state.preempt(victim, victim.state.allocation)
