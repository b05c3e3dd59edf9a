"""Prometheus and Grafana for a service. docs/monitoring.md says how to start them."""
