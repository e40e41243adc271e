"""Keeps `torch.distributed` on one address. By itself it listens on all, or on the host name's."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

from raylite._base import addresses
from raylite._base.extras import import_extra

_GLOO = "GLOO_SOCKET_IFNAME"
_own_values: dict[str, str] = {}  # The variables that were set here.


def serve_store(host: str, timeout: timedelta) -> Any:
    """Start the `TCPStore` at which ranks meet, on a free port of this address."""
    distributed = import_extra("torch.distributed", "A process group", "train")
    listener = addresses.listen(host, 0)
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,  # A library that is given MASTER_PORT then shares this server.
        master_listen_fd=listener.detach(),
    )


def gloo_interfaces(host: str) -> str:
    """Return the user's choice, or else the interface of this address."""
    return _chosen(_GLOO) or addresses.interface_of(host)


def use_interface_of(host: str) -> None:
    """Have Gloo and NCCL listen there, unless the user has chosen an interface for them."""
    for variable, mark in {_GLOO: "", "NCCL_SOCKET_IFNAME": "="}.items():  # "=" rules out prefixes.
        if not _chosen(variable):
            os.environ[variable] = _own_values[variable] = mark + addresses.interface_of(host)


def _chosen(variable: str) -> str | None:
    value = os.environ.get(variable)
    return None if value == _own_values.get(variable) else value
