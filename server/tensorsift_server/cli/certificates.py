"""Reads and checks PEM files for TLS. gRPC would find a bad one only when it connects, and not name it."""

import codecs
import ssl
from pathlib import Path

import click


def authorities(path: Path) -> bytes:
    """Read a PEM file of one or more certificates."""
    pem = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise click.ClickException(f"{path} is not a PEM file of certificates") from None
    return pem


def identity(certificate: Path, key: Path) -> tuple[bytes, bytes]:
    """Read a private key and its certificate chain, and return them in that order, as gRPC takes them."""

    def no_password() -> str:
        raise click.ClickException(f"{key} is encrypted; give a key that needs no password")

    chain, secret = authorities(certificate), _read(key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except ssl.SSLError as error:
        cause = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
        raise click.ClickException(f"{key} is not a usable PEM private key of {certificate}{cause}") from None
    return secret, chain


def server_context(certificate: Path, key: Path, callers: Path | None) -> ssl.SSLContext:
    """The TLS settings of the HTTP port, from files that have been checked."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    if callers:
        context.load_verify_locations(callers)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
