"""The settings of a server process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tensorsift_server.cli.options import Address


@dataclass(frozen=True)
class Settings:
    """The parsed flags of `serve`, each under its own name. Its `--help` describes them."""

    listen: Address
    http_listen: Address | None
    http_hosts: tuple[str, ...]
    socket: Path | None
    load: tuple[Path, ...]
    only: tuple[str, ...]
    skip: tuple[str, ...]
    load_conflict: Literal["file", "stored"] | None
    devices: tuple[str, ...]
    memory: int | None
    data_dir: Path | None
    token_file: Path | None
    no_auth: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    read_only: bool
    metrics_listen: Address | None
    ray: str | None
    shards: int | None
    child: bool
    no_optimise: bool
