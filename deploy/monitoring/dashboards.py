"""The two dashboards. `python -m deploy.monitoring.dashboards` writes their JSON."""

from pathlib import Path

from deploy.monitoring.panels import (
    chart,
    events,
    mean,
    page,
    percentile,
    percentiles,
    rate,
    series,
)

FOLDER = Path(__file__).parent / "grafana" / "dashboards"
PREFILL, DECODE = 'role="prefill"', 'role="decode"'
STAGES = {
    stage: f"request_{stage.replace(' ', '_')}_time_seconds"
    for stage in ("queue", "prefill", "transfer", "first step")
}
MET = rate("slo_requests_total", 'met="true"', by="slo")
MOVED = rate("kv_transfer_bytes_total", by="worker")
EXPERTS = rate("expert_tokens_total", by="role, worker")

# fmt: off
OVERVIEW = {
    "What clients see": [
        chart("Time to first token", "s", "From arrival at the router.",
              percentiles("time_to_first_token_seconds")),
        chart("Inter-token latency", "s", "Between two outputs of one choice.",
              percentiles("inter_token_latency_seconds")),
        chart("SLO attainment", "percentunit", "Requests within --ttft-slo-ms and --itl-slo-ms.",
              {"{slo}": f"{MET} / {rate('slo_requests_total', by='slo')}"}),
        chart("Requests", "reqps", "Those that finished, and errors by HTTP status.",
              {"finished": rate("e2e_request_latency_seconds_count"),
               "{code}": rate("request_failures_total", by="code") + " > 0"}),
        chart("Tokens", "cps", "Prompt tokens count whether or not they were cached.",
              {"prompt": rate("prompt_tokens_total"),
               "generated": rate("generation_tokens_total")}),
        chart("Request latency", "s", "From arrival to the last token.",
              percentiles("e2e_request_latency_seconds")),
    ],
    "Where the time to a first token goes": [
        chart("Stages, mean", "s", "They add up to the time to first token, less the router's.",
              {stage: mean(name) for stage, name in STAGES.items()}, stacked=True),
        chart("Stages, p99", "s", "Each stage's own slowest requests.",
              {stage: percentile(99, name) for stage, name in STAGES.items()}),
        chart("Prefix cache hits", "percentunit", "Prompt tokens that no worker had to compute.",
              {"hits": rate("prefix_cache_hits_total") + " / "
                       + rate("prefix_cache_queries_total")}),
    ],
    "Workers": [
        chart("Workers in service", "short", "By the router that sees the fewest.",
              {"{pool}": f"min by (pool) ({series('workers')})",
               "{pool} wanted": f"max by (pool) ({series('workers_wanted')})",
               "{pool} at most": f"max by (pool) ({series('workers_max')})"}),
        chart("Requests on workers", "short", "One that is being prefilled is on both roles.",
              {f"{{role}} {state}": f"sum by (role) ({series(f'num_requests_{state}')})"
               for state in ("running", "waiting")}),
        chart("Retries and preemptions", "cps", "Each delays a request. None changes its tokens.",
              {"migrations": rate("migrations_total"),
               "hand-off retries": rate("handoff_retries_total"),
               "preemptions": rate("num_preemptions_total"),
               "of which retractions": rate("retractions_total")}),
    ],
    "Updates and flips": [
        chart("Workers by version", "short", "Each `baton update` makes the next version.",
              {"version {version}": f"max by (version) ({series('workers_by_version')})"},
              stacked=True),
        chart("Updates", "short", "Whether one is under way, and how each ended.",
              {"in progress": f"max({series('update_in_progress')})",
               "{outcome}": events("updates_total", by="outcome")}),
        chart("Flips and losses", "short", "A lost worker ended, or was cut off, with no drain.",
              {"flipped to {to}": events("role_flips_total", by="to"),
               "{pool} lost": events("worker_losses_total", by="pool")}),
    ],
}

WORKERS = {
    "Prefill": [
        chart("Queued prompt tokens", "short", "Still to compute.",
              {"{worker}": series("queued_prompt_tokens")}),
        chart("Prompt tokens computed", "cps", "On a decode worker, they delay its streams.",
              {"{worker}": rate("prompt_tokens_computed_total", by="worker")}),
        chart("Prefill workers busy", "percentunit", "The share of time spent in steps.",
              {"{worker}": rate("step_time_seconds_sum", PREFILL, by="worker")}),
    ],
    "Transfer": [
        chart("Bytes pulled", "Bps", "Prefill workers pull earlier turns back from decode.",
              {"{kind} to {role}": rate("kv_transfer_bytes_total", by="kind, role")}),
        chart("Speed while reading", "Bps", "A fall-back from RDMA to TCP shows here.",
              {"{worker}": f"{MOVED} / {rate('kv_transfer_seconds_total', by='worker')}"}),
        chart("Links by transport", "short", "Between GPUs, tcp is a fall-back.",
              {"{transport}": f"sum by (transport) ({series('kv_transfer_links')})"}),
        chart("Left when prefill ended", "percentunit", "The rest moved during the prefill.",
              {"{worker}": rate("kv_transfer_late_bytes_total", DECODE, by="worker")
                           + f" / {MOVED}"}),
        chart("Failed pulls", "cps", "By the worker that was reading.",
              {"{worker}": rate("kv_transfer_failures_total", by="worker")}),
        chart("Leases", "short", "Caches held for a peer to read.",
              {"{worker}": series("leases_held")}),
        chart("Oldest lease", "s", "It lasts from a prompt's first chunk until the last is read.",
              {"{worker}": series("oldest_lease_age_seconds")}),
    ],
    "Decode": [
        chart("Step time", "s", "A stream gets one output for each step.",
              {"{worker} mean": mean("step_time_seconds", DECODE, by="worker"),
               "{worker} p99": percentile(99, "step_time_seconds", DECODE, by="worker")}),
        chart("Streams", "short", "Waiting requests lack pages, a slot or a place in the batch.",
              {f"{{worker}} {state}": series(f"num_requests_{state}", DECODE)
               for state in ("running", "waiting")}),
        chart("Batch rows", "short", "The mean, over the steps that have a row of that kind.",
              {"{kind} on {role}": mean("batch_rows", by="kind, role")}),
        chart("Graph share", "percentunit", "static is the graph's code path without capture.",
              {"{mode}": rate("decode_steps_total", by="mode")
                         + f" / scalar({rate('decode_steps_total')})"}, stacked=True),
        chart("Draft tokens", "cps", "Speculation pays when the two are close.",
              {"drafted": rate("draft_tokens_total"),
               "accepted": rate("accepted_draft_tokens_total")}),
        chart("Preemptions", "cps", "Requests evicted for lack of pages.",
              {"{worker}": rate("num_preemptions_total", DECODE, by="worker")}),
    ],
    "Attention groups": [
        chart("Requests by group", "short", "A group after the first adds .N to its worker's id.",
              {"{worker}": series("num_requests_running")}),
        chart("Tokens sent to experts", "cps", "0 unless a worker has several attention groups.",
              {"{worker}": rate("expert_tokens_total", by="worker")}),
        chart("Expert imbalance", "short", "The busiest group over its role's mean, or 0 if idle.",
              {"{role}": f"max by (role) ({EXPERTS})"
                         f" / clamp_min(avg by (role) ({EXPERTS}), 1e-9)"}),
    ],
    "Cache": [
        chart("KV pages in use", "percentunit", "Held by requests or transfers.",
              {"{worker}": series("kv_cache_usage_perc")}),
        chart("Window pages in use", "percentunit", "0 for a model with no sliding window.",
              {"{worker}": series("window_usage_ratio")}),
        chart("State slots in use", "percentunit", "0 for a model with no recurrent layer.",
              {"{worker}": series("state_slot_usage_ratio")}),
        chart("Cached pages", "short", "Kept for later prompts, until the room is needed.",
              {"{worker}": series("pages_cached"),
               "{worker} host": series("host_pages_cached")}),
    ],
}
# fmt: on


def build() -> dict[Path, str]:
    return {
        FOLDER / "overview.json": page("baton-overview", "Baton: overview", OVERVIEW),
        FOLDER / "workers.json": page("baton-workers", "Baton: prefill, transfer, decode", WORKERS),
    }


if __name__ == "__main__":
    for path, text in build().items():
        path.write_text(text)
