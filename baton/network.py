"""Addresses, in IPv4 or IPv6."""

import socket


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if family(host) == socket.AF_INET6 else f"{host}:{port}"
