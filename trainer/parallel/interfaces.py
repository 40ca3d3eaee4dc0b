"""Picks the network interface for gloo, where its own choice cannot reach the other nodes."""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
LOCAL_PREFIXES = ("lo", "docker", "virbr", "veth", "br-")


def point_gloo_at_the_network(store: dist.Store, rank: int, size: int) -> None:
    """gloo listens where the node's name leads, which Debian and many containers make loopback.

    NCCL picks an interface instead, so it works there, and the groups for small values would not.
    """
    store.set(f"host/{rank}", host := socket.gethostname())
    if os.environ.get(GLOO_INTERFACE) or not _leads_to_loopback(host):
        return
    hosts = {store.get(f"host/{each}") for each in range(size)}
    if len(hosts) > 1 and (interface := outward_interface()):
        os.environ[GLOO_INTERFACE] = interface


def outward_interface() -> str | None:
    """The first that is up and has an address, among those that NCCL_SOCKET_IFNAME allows."""
    states = psutil.net_if_stats()
    usable = [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in states
        and states[name].isup
        and any(each.family == socket.AF_INET for each in addresses)
    ]
    if not (rule := os.environ.get("NCCL_SOCKET_IFNAME")):
        return next((name for name in usable if not name.startswith(LOCAL_PREFIXES)), None)
    # NCCL takes prefixes. A leading ^ excludes them, and = makes them whole names.
    listed, is_exact = tuple(rule.lstrip("^=").split(",")), "=" in rule[:2]
    for name in usable:
        is_listed = name in listed if is_exact else name.startswith(listed)
        if is_listed if rule[0] != "^" else not (is_listed or name.startswith("lo")):
            return name
    return None


def _leads_to_loopback(host: str) -> bool:
    try:
        address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:  # gloo then falls back on loopback.
        return True
    return ipaddress.ip_address(address).is_loopback
