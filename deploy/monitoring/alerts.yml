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
