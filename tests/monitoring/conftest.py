def pytest_configure(config):
    # We keep to the classic dashboard format, which every Grafana loads.
    config.addinivalue_line("filterwarnings", "ignore:Prefer using dashboardv2:DeprecationWarning")
