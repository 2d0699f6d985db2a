"""The interface that we predict, beside the one that a real NCCL picks. It needs no GPU for that."""

import json
import re
import subprocess
import sys

import pytest

from preflight.facts.nccl import NcclSettings
from preflight.facts.network import Interface, Interfaces
from tests.support import rig
from tests.support.running import real_nccl

MACHINES = {
    "bridge-first": [
        "br-1 172.18.0.1/16 up",
        "docker0 172.17.0.1/16 up",
        "eth10 10.0.1.1/24 up",
        "eth1 10.0.0.1/24 up",
    ],
    "link-down": ["virbr0 192.168.122.1/24 up", "eth1 10.0.0.1/24 down", "en0 fd00::1/64 up"],
    "infiniband": ["eth1 10.0.0.1/24 up", "ib0 10.1.0.1/24 up"],
    "docker-only": ["docker0 172.17.0.1/16 up"],
}
VALUES = [
    "",
    "e",
    "eth1",
    "=eth1",
    "eth1,br",
    "^docker0",
    "^=lo,br-1",
    "=^eth1",
    "eth1:7",
    " eth1",
    "eth*",
    "en",
    "wl,,ib",
]
INSIDE = """
import ctypes, json, os, subprocess, sys
from preflight.probes.network import interfaces

library, links, values = json.loads(sys.argv[1])
far = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
far.stdout.readline()
script = ["ip link set lo up"]
for index, (name, address, state) in enumerate(map(str.split, links)):
    script += [f"ip link add {name} type veth peer name f{index} netns {far.pid}"]
    script += [f"ip link set {name} addrgenmode none", f"nsenter -t {far.pid} -n ip link set f{index} up"]
    script += [f"ip address add {address} dev {name}", f"ip link set {name} {state}"]
subprocess.run(["sh", "-ec", ";".join(script)], check=True)
while not all(each.running == each.up for each in interfaces().all):
    pass
ask = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128))"
settings = ({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL", "NCCL_SOCKET_IFNAME": value} for value in values)
words = [sys.executable, "-Sc", ask, library]
logs = [subprocess.run(words, env=env, capture_output=True, text=True).stdout for env in settings]
version = ctypes.c_int()
ctypes.CDLL(library).ncclGetVersion(ctypes.byref(version))
print(json.dumps([version.value, [each._asdict() for each in interfaces().all], logs]))
"""


@pytest.mark.parametrize("machine", MACHINES)
def test_nccl_picks_what_we_predict(machine):
    if reason := rig.obstacle():
        pytest.skip(reason)
    order = json.dumps([str(real_nccl()), MACHINES[machine], VALUES])
    code, found, logs = json.loads(
        subprocess.check_output(["unshare", "--net", sys.executable, "-c", INSIDE, order], timeout=300)
    )
    interfaces = Interfaces(all=tuple(Interface(**each) for each in found))
    version = (code // 10000, code // 100 % 100, code % 100)
    predicted, real = {}, {}
    for value, log in zip(VALUES, logs, strict=True):
        chosen = interfaces.for_nccl(NcclSettings(values={"NCCL_SOCKET_IFNAME": value}), version)
        predicted[value] = [interface.name for interface in chosen[:1]]
        real[value] = re.findall(r"Bootstrap ?: Using ([\w-]+):", log)
    assert real[""]
    assert predicted == real
