"""Addresses, and the rule for servers that hsdump runs: beyond loopback they need a key."""

import ipaddress
import os
import socket

from hsdump.common.errors import UsageError
from hsdump.common.options import Options

FEED_KEY_VARIABLE = "HSDUMP_FEED_KEY"


def feed_key_from_environment() -> str:
    return os.getenv(FEED_KEY_VARIABLE, "").strip()


class OpenPortOptions(Options):
    help_group = "Serving"

    no_key: bool = False
    """Listen beyond loopback with no key, so that anyone who reaches the port can use it."""

    def allow_without_key(self, host: str, key_variable: str) -> None:
        """Raise UsageError if a server without a key must not listen on this host."""
        if not self.no_key and not is_loopback(host):
            raise UsageError(
                f"with --host {host!r}, anyone who reaches the port could use this server: set "
                f"${key_variable}, here and for its callers, or pass --no-key"
            )


def is_loopback(host: str) -> bool:
    """Whether every address of this host name is one that only this machine can reach."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # as for the empty name, which means every interface
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def address_towards(host: str) -> str:
    """Return this machine's address on the network that reaches `host`. Nothing is sent."""
    family, *_, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
