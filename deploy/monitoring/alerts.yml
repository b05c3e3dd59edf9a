# docs/monitoring.md says what to do about each. tests/monitoring/alerts_test.yml tests them.
groups:
  - name: baton
    rules:
      - alert: BatonRouterDown
        expr: max by (service, instance) (up{job="baton"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }}: the router at {{ $labels.instance }} doesn't answer."

      - alert: BatonNotFound
        expr: absent(up{job="baton"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus has found no Baton service.

      - alert: BatonNoDecodeWorker
        expr: min by (service) (baton_workers{pool="decode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }}: a router has no decode worker."

      # A service with --prefill 0 never had one.
      - alert: BatonNoPrefillWorker
        expr: |
          min by (service) (baton_workers{pool="prefill"}) == 0
          and max by (service) (max_over_time(baton_workers{pool="prefill"}[1d])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: decode workers are computing the prompts."

      - alert: BatonPagesLeaked
        expr: |
          sum by (service, worker) (
            baton_pages_in_use + baton_window_pages_in_use + baton_state_slots_in_use
          ) > 0
          and sum by (service, worker) (
            baton_num_requests_running + baton_num_requests_waiting + baton_leases_held
          ) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.worker }} is idle, but holds pages or slots."

      - alert: BatonLeaseStuck
        expr: max by (service, worker) (baton_oldest_lease_age_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.worker }} has held a lease for 10 minutes."

      # One lost worker fails several pulls at once. That leaves the window before this fires.
      - alert: BatonTransfersFailing
        expr: sum by (service, worker) (rate(baton_kv_transfer_failures_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: pulls by {{ $labels.worker }} keep failing."

      - alert: BatonRequestsFailing
        expr: |
          sum by (service) (rate(baton_request_failures_total{code=~"429|5.."}[2m]))
          > 0.05 * sum by (service) (rate(baton_e2e_request_latency_seconds_count[2m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }}: more than one request fails for 20 that finish."

      # The objective is that 99% of requests meet each target, so 0.01 is the budget. The short
      # window ends an alert soon after the trouble ends.
      - alert: BatonSloFastBurn
        expr: |
          sum by (service, slo) (rate(baton_slo_requests_total{met="false"}[1h]))
            / sum by (service, slo) (rate(baton_slo_requests_total[1h])) > 14.4 * 0.01
          and sum by (service, slo) (rate(baton_slo_requests_total{met="false"}[5m]))
            / sum by (service, slo) (rate(baton_slo_requests_total[5m])) > 14.4 * 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }}: many requests miss the {{ $labels.slo }} target."

      - alert: BatonSloSlowBurn
        expr: |
          sum by (service, slo) (rate(baton_slo_requests_total{met="false"}[6h]))
            / sum by (service, slo) (rate(baton_slo_requests_total[6h])) > 6 * 0.01
          and sum by (service, slo) (rate(baton_slo_requests_total{met="false"}[30m]))
            / sum by (service, slo) (rate(baton_slo_requests_total[30m])) > 6 * 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: requests keep missing the {{ $labels.slo }} target."

      # A drain or one lost worker moves streams at once. That leaves the window before these fire.
      - alert: BatonStreamsMoving
        expr: |
          sum by (service) (rate(baton_migrations_total[5m])) > 0
          unless max by (service) (baton_update_in_progress) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: streams keep moving between workers."

      - alert: BatonHandoffsRedone
        expr: sum by (service) (rate(baton_handoff_retries_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: hand-offs keep being redone."

      # A preemption frees pages, so a full cache doesn't look full at every scrape.
      - alert: BatonCacheFull
        expr: |
          max by (service, worker) (
            max_over_time(baton_kv_cache_usage_perc[5m]) > 0.9
            or max_over_time(baton_window_usage_ratio[5m]) > 0.9
          )
          and sum by (service, worker) (rate(baton_num_preemptions_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.worker }} keeps running out of pages."

      # Its low point is above its high point of 10 minutes before, which no burst achieves.
      - alert: BatonQueueGrowing
        expr: |
          sum by (service, role) (min_over_time(baton_num_requests_waiting[5m]))
          > sum by (service, role) (max_over_time(baton_num_requests_waiting[5m] offset 10m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: the queue for {{ $labels.role }} keeps growing."

      # A step that also has a prompt's rows is never a graph, so some share of others is normal.
      - alert: BatonNoGraphs
        expr: |
          sum by (service, worker) (rate(baton_decode_steps_total{mode="graph"}[5m]))
            / sum by (service, worker) (rate(baton_decode_steps_total[5m])) < 0.1
          and max by (service, worker) (baton_on_gpu) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.worker }} decodes without CUDA graphs."

      - alert: BatonGpuLinkOnTcp
        expr: |
          sum by (service, worker) (baton_kv_transfer_links{transport="tcp"}) > 0
          and max by (service, worker) (baton_on_gpu) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.worker }} reads GPU memory over TCP."

      - alert: BatonWorkersMissing
        expr: |
          max by (service, pool) (baton_workers_wanted - baton_workers) > 0
          unless on (service) baton_update_in_progress == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.pool }} has fewer workers than it should."

      # This counts occasions, since one lost node breaks many links at once.
      - alert: BatonWorkersRestarting
        expr: max by (service, pool) (changes(baton_worker_losses_total[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.pool }} workers keep being lost."

      - alert: BatonAutoscalerAtMaximum
        expr: max by (service, pool) (baton_workers_wanted >= baton_workers_max)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.pool }} can't grow any further."

      - alert: BatonUpdateFailed
        expr: max by (service) (increase(baton_updates_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: an update has failed."

      # A long update is fine for as long as it replaces workers.
      - alert: BatonUpdateStuck
        expr: |
          max by (service) (baton_update_in_progress) == 1
          unless max by (service) (changes(baton_workers_by_version[2m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: an update has replaced no worker for 30 minutes."

      - alert: BatonCertificateExpiring
        expr: min by (service) (baton_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: the TLS certificate has under 14 days left."
