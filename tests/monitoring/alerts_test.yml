# For `promtool test rules`. There is one sample a minute.
rule_files: [../../deploy/monitoring/alerts.yml]

tests:
  - name: one router of two stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="baton", service="s", instance="a"}', values: 1 1 0 0}
      - {series: 'up{job="baton", service="s", instance="b"}', values: 1 0 1 1}
      - {series: 'up{job="other", instance="c"}', values: 0x3}
    alert_rule_test:
      - {eval_time: 2m, alertname: BatonRouterDown}
      - eval_time: 3m
        alertname: BatonRouterDown
        exp_alerts:
          - exp_labels: {severity: critical, service: s, instance: a}
            exp_annotations: {summary: "s: the router at a doesn't answer."}

  - name: discovery finds nothing at first
    interval: 1m
    input_series:
      - {series: 'up{job="baton", service="s", instance="a"}', values: _x6 1}
    alert_rule_test:
      - eval_time: 5m
        alertname: BatonNotFound
        exp_alerts:
          - exp_labels: {severity: critical, job: baton}
            exp_annotations: {summary: Prometheus has found no Baton service.}
      - {eval_time: 6m, alertname: BatonNotFound}

  - name: a role has no worker
    interval: 1m
    input_series:
      - {series: 'baton_workers{service="s", worker="a", pool="decode"}', values: 1 0 1 0x4}
      - {series: 'baton_workers{service="s", worker="b", pool="decode"}', values: 1x7}
      - {series: 'baton_workers{service="s", worker="a", pool="prefill"}', values: 1 0x6}
      - {series: 'baton_workers{service="colocated", pool="decode"}', values: 1x7}
      - {series: 'baton_workers{service="colocated", pool="prefill"}', values: 0x7}
    alert_rule_test:
      - {eval_time: 1m, alertname: BatonNoDecodeWorker}
      - eval_time: 4m
        alertname: BatonNoDecodeWorker
        exp_alerts:
          - exp_labels: {severity: critical, service: s}
            exp_annotations: {summary: "s: a router has no decode worker."}
      - {eval_time: 5m, alertname: BatonNoPrefillWorker}
      - eval_time: 6m
        alertname: BatonNoPrefillWorker
        exp_alerts:
          - exp_labels: {severity: warning, service: s}
            exp_annotations: {summary: "s: decode workers are computing the prompts."}

  - name: a slot, then pages, are held first with a reason and then without
    interval: 1m
    input_series:
      - {series: 'baton_pages_in_use{service="s", worker="w"}', values: 5x8 0x2 5 0}
      - {series: 'baton_window_pages_in_use{service="s", worker="w"}', values: 0x12}
      - {series: 'baton_state_slots_in_use{service="s", worker="w"}', values: 0x8 1x2 0 0}
      - {series: 'baton_num_requests_running{service="s", worker="w"}', values: 1x2 0x10}
      - {series: 'baton_num_requests_waiting{service="s", worker="w"}', values: 0x2 1x2 0x7}
      - {series: 'baton_leases_held{service="s", worker="w"}', values: 0x5 1x2 0x4}
    alert_rule_test:
      - {eval_time: 2m, alertname: BatonPagesLeaked}
      - {eval_time: 5m, alertname: BatonPagesLeaked}
      - {eval_time: 8m, alertname: BatonPagesLeaked}
      - eval_time: 11m
        alertname: BatonPagesLeaked
        exp_alerts: &leak
          - exp_labels: {severity: warning, service: s, worker: w}
            exp_annotations: {summary: "s: w is idle, but holds pages or slots."}
      - {eval_time: 12m, alertname: BatonPagesLeaked, exp_alerts: *leak}
      - {eval_time: 13m, alertname: BatonPagesLeaked}

  - name: a lease never ends
    interval: 1m
    input_series:
      - {series: 'baton_oldest_lease_age_seconds{service="s", worker="w"}', values: 0+60x11}
    alert_rule_test:
      - {eval_time: 10m, alertname: BatonLeaseStuck}
      - eval_time: 11m
        alertname: BatonLeaseStuck
        exp_alerts:
          - exp_labels: {severity: warning, service: s, worker: w}
            exp_annotations: {summary: "s: w has held a lease for 10 minutes."}

  - name: pulls fail all the time on one worker, and once on another
    interval: 1m
    input_series:
      - {series: 'baton_kv_transfer_failures_total{service="s", worker="a"}', values: 0+1x6}
      - {series: 'baton_kv_transfer_failures_total{service="s", worker="b"}', values: 0 50x5}
    alert_rule_test:
      - eval_time: 6m
        alertname: BatonTransfersFailing
        exp_alerts:
          - exp_labels: {severity: warning, service: s, worker: a}
            exp_annotations: {summary: "s: pulls by a keep failing."}

  - name: requests fail by the service's fault, or by the clients'
    interval: 1m
    input_series:
      - {series: 'baton_request_failures_total{service="s", code="503"}', values: 0+3x6}
      - {series: 'baton_request_failures_total{service="s", code="429"}', values: 0+3x6}
      - {series: 'baton_e2e_request_latency_seconds_count{service="s"}', values: 0+100x6}
      - {series: 'baton_request_failures_total{service="t", code="400"}', values: 0+90x6}
      - {series: 'baton_request_failures_total{service="t", code="500"}', values: 0+4x6}
      - {series: 'baton_e2e_request_latency_seconds_count{service="t"}', values: 0+100x6}
    alert_rule_test:
      - eval_time: 6m
        alertname: BatonRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, service: s}
            exp_annotations: {summary: "s: more than one request fails for 20 that finish."}

  - name: for an hour, half of the requests miss one target, and a tenth the other
    interval: 1m
    input_series:
      - {series: 'baton_slo_requests_total{service="s", slo="ttft", met="true"}', values: 0+50x100}
      - {series: 'baton_slo_requests_total{service="s", slo="ttft", met="false"}', values: 0+50x60 3000x39}
      - {series: 'baton_slo_requests_total{service="s", slo="itl", met="true"}', values: 0+90x100}
      - {series: 'baton_slo_requests_total{service="s", slo="itl", met="false"}', values: 0+10x60 600x39}
      - {series: 'baton_slo_requests_total{service="t", slo="itl", met="true"}', values: 0+99x100}
      - {series: 'baton_slo_requests_total{service="t", slo="itl", met="false"}', values: 0+1x100}
    alert_rule_test:
      - eval_time: 60m
        alertname: BatonSloFastBurn
        exp_alerts:
          - exp_labels: {severity: critical, service: s, slo: ttft}
            exp_annotations: {summary: "s: many requests miss the ttft target."}
      - eval_time: 60m
        alertname: BatonSloSlowBurn
        exp_alerts:
          - exp_labels: {severity: warning, service: s, slo: ttft}
            exp_annotations: {summary: "s: requests keep missing the ttft target."}
          - exp_labels: {severity: warning, service: s, slo: itl}
            exp_annotations: {summary: "s: requests keep missing the itl target."}
      - {eval_time: 66m, alertname: BatonSloFastBurn}
      - {eval_time: 91m, alertname: BatonSloSlowBurn}

  - name: streams move and hand-offs fail all the time, once, or for an update
    interval: 1m
    input_series:
      - {series: 'baton_migrations_total{service="s"}', values: 0+1x16}
      - {series: 'baton_handoff_retries_total{service="s"}', values: 0+1x16}
      - {series: 'baton_update_in_progress{service="s"}', values: 0x16}
      - {series: 'baton_migrations_total{service="once"}', values: 0 90x15}
      - {series: 'baton_handoff_retries_total{service="once"}', values: 0 90x15}
      - {series: 'baton_migrations_total{service="updating"}', values: 0+1x16}
      - {series: 'baton_update_in_progress{service="updating"}', values: 1x16}
    alert_rule_test:
      - eval_time: 16m
        alertname: BatonStreamsMoving
        exp_alerts:
          - exp_labels: {severity: warning, service: s}
            exp_annotations: {summary: "s: streams keep moving between workers."}
      - eval_time: 16m
        alertname: BatonHandoffsRedone
        exp_alerts:
          - exp_labels: {severity: warning, service: s}
            exp_annotations: {summary: "s: hand-offs keep being redone."}

  - name: caches are full with preemptions, and without
    interval: 1m
    input_series:
      - {series: 'baton_kv_cache_usage_perc{service="s", worker="a"}', values: 1 .7 1 .7 1 .7 1 .7 1 .7 1 .7}
      - {series: 'baton_num_preemptions_total{service="s", worker="a"}', values: 0+1x11}
      - {series: 'baton_kv_cache_usage_perc{service="s", worker="b"}', values: 0.2x11}
      - {series: 'baton_window_usage_ratio{service="s", worker="b"}', values: 1x11}
      - {series: 'baton_num_preemptions_total{service="s", worker="b"}', values: 0+1x11}
      - {series: 'baton_kv_cache_usage_perc{service="s", worker="c"}', values: 1x11}
      - {series: 'baton_num_preemptions_total{service="s", worker="c"}', values: 4x11}
    alert_rule_test:
      - eval_time: 11m
        alertname: BatonCacheFull
        exp_alerts:
          - exp_labels: {severity: warning, service: s, worker: a}
            exp_annotations: {summary: "s: a keeps running out of pages."}
          - exp_labels: {severity: warning, service: s, worker: b}
            exp_annotations: {summary: "s: b keeps running out of pages."}

  - name: one queue grows, and another jumps and stays
    interval: 1m
    input_series:
      - {series: 'baton_num_requests_waiting{service="s", role="prefill"}', values: 0+2x25}
      - {series: 'baton_num_requests_waiting{service="s", role="decode"}', values: 0x9 50x15}
    alert_rule_test:
      - {eval_time: 15m, alertname: BatonQueueGrowing}
      - eval_time: 25m
        alertname: BatonQueueGrowing
        exp_alerts:
          - exp_labels: {severity: warning, service: s, role: prefill}
            exp_annotations: {summary: "s: the queue for prefill keeps growing."}

  - name: a GPU has no graphs and no RDMA, another has both, and a CPU needs neither
    interval: 1m
    input_series:
      - {series: 'baton_on_gpu{service="s", worker="slow"}', values: 1x16}
      - {series: 'baton_decode_steps_total{service="s", worker="slow", mode="graph"}', values: 0x16}
      - {series: 'baton_decode_steps_total{service="s", worker="slow", mode="eager"}', values: 0+50x16}
      - {series: 'baton_kv_transfer_links{service="s", worker="slow", transport="tcp"}', values: 1x16}
      - {series: 'baton_on_gpu{service="s", worker="fast"}', values: 1x16}
      - {series: 'baton_decode_steps_total{service="s", worker="fast", mode="graph"}', values: 0+50x16}
      - {series: 'baton_decode_steps_total{service="s", worker="fast", mode="eager"}', values: 0+50x16}
      - {series: 'baton_kv_transfer_links{service="s", worker="fast", transport="rdma"}', values: 1x16}
      - {series: 'baton_on_gpu{service="s", worker="cpu"}', values: 0x16}
      - {series: 'baton_decode_steps_total{service="s", worker="cpu", mode="graph"}', values: 0x16}
      - {series: 'baton_decode_steps_total{service="s", worker="cpu", mode="eager"}', values: 0+50x16}
      - {series: 'baton_kv_transfer_links{service="s", worker="cpu", transport="tcp"}', values: 1x16}
    alert_rule_test:
      - eval_time: 16m
        alertname: BatonNoGraphs
        exp_alerts:
          - exp_labels: {severity: warning, service: s, worker: slow}
            exp_annotations: {summary: "s: slow decodes without CUDA graphs."}
      - eval_time: 16m
        alertname: BatonGpuLinkOnTcp
        exp_alerts:
          - exp_labels: {severity: warning, service: s, worker: slow}
            exp_annotations: {summary: "s: slow reads GPU memory over TCP."}

  - name: a worker is missing for good, while it loads, or for an update
    interval: 1m
    input_series:
      - {series: 'baton_workers_wanted{service="s", pool="decode"}', values: 3x15}
      - {series: 'baton_workers{service="s", pool="decode"}', values: 2x15}
      - {series: 'baton_workers_wanted{service="s", pool="prefill"}', values: 2x15}
      - {series: 'baton_workers{service="s", pool="prefill"}', values: 1x10 2x4}
      - {series: 'baton_update_in_progress{service="s"}', values: 0x15}
      - {series: 'baton_workers_wanted{service="updating", pool="decode"}', values: 3x15}
      - {series: 'baton_workers{service="updating", pool="decode"}', values: 2x15}
      - {series: 'baton_update_in_progress{service="updating"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: BatonWorkersMissing}
      - eval_time: 15m
        alertname: BatonWorkersMissing
        exp_alerts:
          - exp_labels: {severity: warning, service: s, pool: decode}
            exp_annotations: {summary: "s: decode has fewer workers than it should."}

  - name: two routers see a worker lost again and again, and a node lost once
    interval: 1m
    input_series:
      - {series: 'baton_worker_losses_total{service="s", worker="a", pool="decode"}', values: 0 1x9 2x9 3}
      - {series: 'baton_worker_losses_total{service="s", worker="b", pool="decode"}', values: 0 1x9 2x9 3}
      - {series: 'baton_worker_losses_total{service="s", worker="a", pool="prefill"}', values: 0 8x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonWorkersRestarting}
      - eval_time: 21m
        alertname: BatonWorkersRestarting
        exp_alerts:
          - exp_labels: {severity: warning, service: s, pool: decode}
            exp_annotations: {summary: "s: decode workers keep being lost."}

  - name: a role is at its maximum, below it, or doesn't scale
    interval: 1m
    input_series:
      - {series: 'baton_workers_wanted{service="s", pool="decode"}', values: 4x30}
      - {series: 'baton_workers_max{service="s", pool="decode"}', values: 4x30}
      - {series: 'baton_workers_wanted{service="s", pool="prefill"}', values: 3x30}
      - {series: 'baton_workers_max{service="s", pool="prefill"}', values: 4x30}
      - {series: 'baton_workers_wanted{service="fixed", pool="decode"}', values: 4x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: BatonAutoscalerAtMaximum}
      - eval_time: 30m
        alertname: BatonAutoscalerAtMaximum
        exp_alerts:
          - exp_labels: {severity: warning, service: s, pool: decode}
            exp_annotations: {summary: "s: decode can't grow any further."}

  - name: an update succeeds, and the next fails
    interval: 1m
    input_series:
      - {series: 'baton_updates_total{service="s", outcome="done"}', values: 0 1x18}
      - {series: 'baton_updates_total{service="s", outcome="failed"}', values: 0 0 0 1x16}
    alert_rule_test:
      - {eval_time: 2m, alertname: BatonUpdateFailed}
      - eval_time: 3m
        alertname: BatonUpdateFailed
        exp_alerts:
          - exp_labels: {severity: warning, service: s}
            exp_annotations: {summary: "s: an update has failed."}
      - {eval_time: 19m, alertname: BatonUpdateFailed}

  - name: one update replaces no worker, and another is only slow
    interval: 1m
    input_series:
      - {series: 'baton_update_in_progress{service="s"}', values: 1x30}
      - {series: 'baton_workers_by_version{service="s", version="0"}', values: 4x30}
      - {series: 'baton_update_in_progress{service="slow"}', values: 1x30}
      - {series: 'baton_workers_by_version{service="slow", version="0"}', values: 4x19 3x10}
    alert_rule_test:
      - {eval_time: 29m, alertname: BatonUpdateStuck}
      - eval_time: 30m
        alertname: BatonUpdateStuck
        exp_alerts:
          - exp_labels: {severity: warning, service: s}
            exp_annotations: {summary: "s: an update has replaced no worker for 30 minutes."}

  - name: one router's certificate expires in 14 days and 90 seconds
    interval: 1m
    input_series:
      - {series: 'baton_certificate_expiry_timestamp_seconds{service="s", worker="a"}', values: 1209690x2}
      - {series: 'baton_certificate_expiry_timestamp_seconds{service="s", worker="b"}', values: 9000000x2}
    alert_rule_test:
      - {eval_time: 1m, alertname: BatonCertificateExpiring}
      - eval_time: 2m
        alertname: BatonCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, service: s}
            exp_annotations: {summary: "s: the TLS certificate has under 14 days left."}
