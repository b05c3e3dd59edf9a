"""Which workers the admin routes act on, with no Ray."""

from types import SimpleNamespace

from deploy.control.routes import _workers
from deploy.ray_compat.controller import Deployment, ReplicaInfo


def test_a_worker_that_serves_can_be_drained_before_serve_calls_it_running():
    states = dict(old="running", serving="starting", loading="starting", leaving="stopping")
    pool = Deployment(3, [ReplicaInfo(*each) for each in states.items()], 0, 1, None)
    fleet = SimpleNamespace(groups_of=lambda worker: [] if worker == "loading" else [worker])
    found = _workers(SimpleNamespace(fleet=fleet), SimpleNamespace(pools={"decode": pool}))
    assert found == ["old", "serving"]
