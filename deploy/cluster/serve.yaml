# For a Ray cluster that has Baton installed on every node:
#
#     serve deploy deploy/cluster/serve.yaml
#
# It needs BATON_API_KEY in the environment of each router's node. See docs/cluster.md.
proxy_location: Disabled # The router has its own servers.

applications:
  - name: baton
    import_path: deploy.app:build
    route_prefix: null
    external_scaler_enabled: true # Autoscaling and `baton scale`, `drain` and `restart` need it.
    args: # The settings of docs/configuration.md. Set the counts here, not under `deployments`.
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      host: 0.0.0.0
      prefill: 1
      decode: 1
      max-decode: 2
