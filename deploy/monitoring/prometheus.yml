global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: baton
    # One entry for each service. Any of its routers lists them all, and each reports the workers.
    http_sd_configs:
      - url: http://127.0.0.1:8000/admin/targets
        refresh_interval: 10s
        # For a service with an API key:
        # authorization:
        #   type: Bearer
        #   credentials_file: api-key
    metric_relabel_configs:
      # Count each worker once.
      - source_labels: [leader, role]
        regex: false;(prefill|decode)
        action: drop
      # A worker's series stay the same ones when another router becomes the leader.
      - source_labels: [role]
        regex: prefill|decode
        target_label: instance
        replacement: ""
      - regex: leader
        action: labeldrop
