"""What `check` says of a snapshot's node. A node can be like all the others, and sick."""

import json
from dataclasses import replace

from preflight.cluster.snapshots.replay import prepare_replay
from preflight.cluster.snapshots.storage import Snapshot
from preflight.core.findings import Finding, Status
from preflight.facts.gpus import Driver
from preflight.facts.request import Options

# The checks that can fail with no job, and the stored facts on which that rests, beside the driver's.
CHECKS = ("gpu-health", "cuda-stack", "nccl", "infiniband", "packages")
FACTS = ("libcuda", "xids", "rdma", "nccl_conf", "torch", "torch_kernels", "nccl", "python", "requirements")


class SpotChecker:
    """Spot-checks snapshots. Most nodes of a cluster are in the same state, which is judged once."""

    def __init__(self, options: Options) -> None:
        self._options = Options(only=CHECKS, offline=True, strict=options.strict, warn_only=options.warn_only)
        self._by_state: dict[object, list[Finding]] = {}

    def faults(self, snapshot: Snapshot) -> list[Finding]:
        """Return the node's failures, and its own warnings that will last."""
        state = _state(snapshot)
        if state not in self._by_state:
            report = prepare_replay(snapshot, (), self._options, env={}).report()
            failures = [finding for finding in report.findings if finding.status is Status.FAIL]
            lasting = [finding for finding in report.node_warnings if not finding.transient]
            self._by_state[state] = failures + lasting
        return self._by_state[state]


def _state(snapshot: Snapshot) -> object:
    """Reduce a snapshot to what those checks judge, without serial numbers and what changes with the load."""
    stored = snapshot.stored
    driver = snapshot.known(Driver)
    if driver:
        devices = [replace(gpu, uuid="", free=None, users=(), temperature=None) for gpu in driver.gpus.devices]
        driver = driver._replace(gpus=replace(driver.gpus, devices=tuple(devices)))
    return driver, json.dumps([stored.variables, *map(stored.facts.get, FACTS)])
