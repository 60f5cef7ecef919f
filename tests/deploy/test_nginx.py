"""A real nginx in front of a server, with the manual's settings and with nginx's default limits."""

import asyncio
import contextlib
import getpass
import grp
import os
import re
import subprocess

import numpy as np
import pytest

import tensorsift as ts
from tests.deploy.engine import ROOT, TOOLS, free_ports, run
from tests.support.arrays import assert_same
from tests.support.servers import Server

PAGE = (ROOT / "docs/deploy.md").read_text()
SETTINGS = re.search(r"```nginx\n(.*?)```", PAGE, re.DOTALL)[1]
STOCK = re.sub(r".*(_size|_timeout|_requests|_streams) .*", "", SETTINGS)


@contextlib.contextmanager
def behind_nginx(settings, folder):
    """Start a server behind nginx, and yield the arguments with which `ts.connect` reaches it."""
    run(
        "bash",
        "-euc",
        re.search(r"```sh\n(mkdir -p secrets.*?)\nTENSORSIFT_", PAGE, re.DOTALL)[1],
        cwd=folder,
    )
    secrets, (port,) = folder / "secrets/server", free_ports(1)
    with Server("--device", "cpu", "--token-file", secrets / "tokens") as server:
        for old, new in {
            "443": f"127.0.0.1:{port}",
            "127.0.0.1:50051": server.address,
            "/etc/nginx": secrets,
        }.items():
            settings = settings.replace(old, str(new))
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        user = f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        (folder / "nginx.conf").write_text(
            f"daemon off; pid pid; {user} events {{}} http {{ access_log off; {paths} {settings} }}"
        )
        command = [TOOLS / "conda/sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as nginx:
            try:
                token = (folder / "secrets/token").read_text().strip()
                yield {
                    "address": f"127.0.0.1:{port}",
                    "token": token,
                    "tls": secrets / "ca.pem",
                    "timeout": 60,
                }
            finally:
                nginx.terminate()


def test_the_manuals_settings_carry_every_kind_of_call(tmp_path, rng):
    async def many_at_once():
        async with ts.aio.connect(**arguments) as client:
            add = ts.scatter(await client.put("count", [0]), [0], 1, reduce="add")
            await asyncio.gather(*(client.put("count", add) for _ in range(1500)))
            return await client.get("count")

    with behind_nginx(SETTINGS, tmp_path) as arguments, ts.connect(**arguments) as c:
        for size in (3, 300_000, 10_000_000):
            x = rng.random(size)
            assert_same(c.run(c.put("x", x)), x)
        with pytest.raises(ts.NotFound) as refusal:
            c.get("名" * 340)  # An error's message travels in headers.
        assert refusal.value.reason == "NO_SUCH_TENSOR"
        assert asyncio.run(many_at_once()).tolist() == [1500]


def test_stock_settings_refuse_an_upload_and_the_error_says_where_to_look(tmp_path):
    with behind_nginx(STOCK, tmp_path) as arguments, ts.connect(**arguments) as c:
        assert c.put("small", [1]).shape == (1,)
        with pytest.raises(ts.Error, match=r"HTTP 413.*the proxy's size limits"):
            c.put("large", np.ones(1 << 20))
