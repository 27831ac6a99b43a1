"""Choosing gloo's interface, on mocked hosts."""

import os
import socket
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from frcnn.training import network

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.1", "ib0": "10.1.0.1"}


@pytest.mark.parametrize(
    ("routes", "peer", "stated", "expected"),
    [
        ({"first": "10.0.0.1"}, "", None, "eth0"),  # not the first host
        ({"10.1.0.2": "10.1.0.1"}, "10.1.0.2", None, "ib0"),  # the first host, whose name is loopback to it
        ({}, "", None, None),  # all ranks on one host
        ({"first": "10.0.0.1", "own": "10.1.0.1"}, "", None, None),  # gloo's own choice works
        ({"first": "10.0.0.1"}, "", "ib0", "ib0"),
    ],
)
def test_the_interface_is_the_one_that_leads_to_the_other_hosts(routes, peer, stated, expected, monkeypatch):
    environment = {"MASTER_ADDR": "first"} | ({"GLOO_SOCKET_IFNAME": stated} if stated else {})
    addresses = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(socket, "gethostname", lambda: "own")
    monkeypatch.setattr(network, "address_toward", lambda host: routes.get(host, ""))
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: addresses)
    store = HashStore()
    store.set("1", peer)
    network.choose_gloo_interface(store, 0, 2)
    assert environment.get("GLOO_SOCKET_IFNAME") == expected
    assert store.get("0").decode() == routes.get("first", "")


def test_loopback_is_no_address_for_other_hosts():
    assert network.address_toward("127.0.1.1") == network.address_toward("127.0.0.1") == ""
