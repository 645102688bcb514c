"""The network address of the current Ray node."""

import socket

import ray


def format_host(hostname: str, address: str) -> str:
    return f"{hostname} ({address})"


def get_local_host() -> str:
    """Return this node's hostname and Ray address, as error messages show them."""
    return format_host(socket.gethostname(), ray.util.get_node_ip_address())


def create_rendezvous_url() -> str:
    """Return a free port on this node's Ray address, as the URL at which rank 0 will host a process group's store."""
    address = ray.util.get_node_ip_address()
    is_ipv6 = ":" in address
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    return f"tcp://[{address}]:{port}" if is_ipv6 else f"tcp://{address}:{port}"
