"""Who can reach a worker's port. Each machine here is a network namespace of the test's own."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from forking import Process
from helpers import ROOT, TINY, TOY, arguments, finished, write_cifar_pickles

# The first of each kind is the worker's, the second a member's, and the rest are outsiders'.
ADDRESSES = {
    4: ["10.9.0.1", "10.9.0.2", "10.9.0.3"],
    6: ["fd09::1", "fd09::2", "fd09::3", "fd09:0:0:1::2"],
}
KNOCK = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 2222), 0.4, (sys.argv[2], 0))
except TimeoutError:
    sys.exit(3)
"""


def inside(namespace, *words):
    return subprocess.run(["nsenter", "-n", "-t", str(namespace), *words]).returncode


def worker(namespace, hosts, index=0, script=ROOT / "cifar10_train.py", env=None, **flags):
    cluster = {"worker": [f"[{host}]:2222" if ":" in host else f"{host}:2222" for host in hosts]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    write_cifar_pickles("cifar10_data")
    words = arguments(**TINY | TOY | {"dataset": None} | flags)
    return Process(script, words, ROOT, ".", {"TF_CONFIG": config, **(env or {})}, namespace)


def wait_until_listening(process):
    deadline = time.monotonic() + 60
    while "Waiting for the others" not in process.outputs[1]:
        assert process.status is None and time.monotonic() < deadline, process.outputs
        time.sleep(0.02)


@pytest.fixture
def machines(new_namespace):
    """Two, joined by a cable. The second has the member's and the outsiders' addresses."""
    near, far = new_namespace(), new_namespace()
    inside(near, *f"ip link add cable type veth peer name cable netns {far}".split())
    for version, addresses in ADDRESSES.items():
        for index, address in enumerate(addresses):
            words = [f"{address}/24"] if version == 4 else [f"{address}/32", "nodad"]
            assert not inside(
                far if index else near, "ip", "address", "add", *words, "dev", "cable"
            )
    for machine in (near, far):
        inside(machine, *"ip link set cable up".split())
    return near, far


def admitted(machine, target, source):
    status = inside(machine, sys.executable, "-c", KNOCK, target, source)
    assert status in (0, 3)  # Any other failure would prove nothing.
    return status == 0


@pytest.mark.parametrize("version", [4, 6])
def test_only_members_are_admitted_and_they_train_in_spite_of_a_proxy(machines, version):
    near, far = machines
    hosts, proxy = ADDRESSES[version][:2], {"https_proxy": "http://127.0.0.1:9"}
    chief = worker(near, hosts, env=proxy, worker_timeout_secs=40)
    wait_until_listening(chief)
    deadline = time.monotonic() + 10
    while not admitted(far, *hosts):  # A new cable takes a moment.
        assert time.monotonic() < deadline
    for target, *sources in ADDRESSES.values():
        assert [s for s in sources if admitted(far, target, s)] == [
            s for s in sources if s in hosts
        ]
    for route in ("10.9.0.3/24", "fd09::3/32", "fd09:0:0:1::2/32"):  # So that it calls as a member.
        inside(far, "ip", "address", "del", route, "dev", "cable")
    finished(worker(far, hosts, 1, env=proxy, worker_timeout_secs=40))
    assert "Final test error" in finished(chief).out


def test_a_cluster_on_loopback_is_closed_to_the_network(machines):
    near, far = machines
    chief = worker(near, ["127.0.0.1", "127.0.0.2"])
    wait_until_listening(chief)
    assert admitted(near, "127.0.0.1", "127.0.0.1")
    assert not any(admitted(far, target, source) for target, source, *_ in ADDRESSES.values())
    chief.wait(0)


EARLY = """
import os, socket, cifar10_train
from trainkit.training import port
admit_only = port.admit_only
def late(*arguments):
    early = [socket.create_connection(("127.0.0.1", 2222), 1, (f"127.0.0.{n}", 0)) for n in (1, 9)]
    admit_only(*arguments)
    for connection in early:
        try:
            while connection.recv(1000):
                pass
            print("dropped", flush=True)
        except TimeoutError:
            print("kept", flush=True)
    os._exit(0)
port.admit_only = late
cifar10_train.main()
"""


def test_an_outsider_who_came_before_the_filter_is_dropped(namespace):
    Path("early.py").write_text(EARLY)
    result = finished(worker(namespace, ["127.0.0.1", "127.0.0.2"], script="early.py"))
    assert result.out.split() == ["kept", "dropped"]


def test_without_a_filter_it_starts_only_if_the_risk_is_accepted(namespace):
    Path("unfiltered.py").write_text(
        "import sys, cifar10_train, trainkit.training.port as port\n"
        "port._SO_ATTACH_FILTER = 9999\n"
        "sys.exit(cifar10_train.main())"
    )
    how = {"hosts": ["127.0.0.1", "127.0.0.2"], "script": "unfiltered.py"}
    assert "add --allow_open_port" in finished(worker(namespace, **how), 1).err
    accepted = worker(namespace, **how, allow_open_port=True)
    wait_until_listening(accepted)
    assert "could run code" in accepted.outputs[1] and admitted(namespace, "127.0.0.1", "127.0.0.9")
    accepted.wait(0)
