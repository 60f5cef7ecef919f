"""Helpers that declare flags, and parsers of their values."""

import ipaddress
import re
from typing import Any, NamedTuple

import click

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def option(flag: str, *names: str, **settings: Any) -> Any:
    """Declare a flag that can also be set by its TENSORSIFT_* environment variable."""
    variable = "TENSORSIFT_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


def address(text: str) -> Address:
    host, _, port = str(text).rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:50051")
    return Address(host, int(port))


def size(text: str) -> int:
    """Parse a size into bytes. KiB, MiB and so on are powers of 1,024, and KB, MB and so on of 1,000."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size, such as 512MiB or 8GiB")
    number, unit, binary = match.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def name_filters(make: Any = option) -> Any:
    """A decorator that adds `--only` and `--skip`, for a command that reads tensor files."""
    only = make("--only", multiple=True, metavar="GLOB", help="Repeatable. Take only the tensors so named.")
    skip = make("--skip", multiple=True, metavar="GLOB", help="Repeatable. Leave out the tensors so named.")
    return lambda command: only(skip(command))
