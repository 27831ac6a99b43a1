"""Choosing the network interface on which the processes of a training reach each other.

gloo listens on the address that the host's name resolves to. Debian and Ubuntu map that name to 127.0.1.1,
which no other host can reach.
"""

import os
import socket
from ipaddress import ip_address

import psutil
import torch.distributed as dist


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set GLOO_SOCKET_IFNAME if gloo would choose the loopback interface. Every rank must call this."""
    own = address_toward(os.environ["MASTER_ADDR"])
    store.set(str(rank), own)
    if "GLOO_SOCKET_IFNAME" in os.environ or address_toward(socket.gethostname()):
        return
    if not own:  # this host is MASTER_ADDR, so use the route to another host, if there is one
        peer = next(filter(None, (store.get(str(other)).decode() for other in range(size))), "")
        own = peer and address_toward(peer)
    for name, addresses in psutil.net_if_addrs().items():
        if own and any(each.address == own for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def address_toward(host: str) -> str:
    """Return the address from which this machine reaches `host`, or "" if it is loopback or missing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # for UDP this only looks up the route, and sends nothing
            address = probe.getsockname()[0]
    except OSError:
        return ""
    return "" if ip_address(address).is_loopback else address
