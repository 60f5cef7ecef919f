"""Reads the PEM files of TLS. gRPC would find a bad one only when it connects, and not say which."""

import codecs
import ssl
from pathlib import Path

import click


def authorities(path: Path) -> bytes:
    """One or more certificates."""
    pem = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise click.ClickException(f"{path} is not a PEM file of certificates") from None
    return pem


def identity(certificate: Path, key: Path) -> tuple[bytes, bytes]:
    """The private key and the certificate chain, in gRPC's order."""

    def no_password() -> str:
        raise click.ClickException(f"{key} is encrypted; give a key that needs no password")

    chain, secret = authorities(certificate), _read(key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except ssl.SSLError as error:
        cause = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
        raise click.ClickException(f"{key} is not a usable PEM private key of {certificate}{cause}") from None
    return secret, chain


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
