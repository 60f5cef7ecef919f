"""Callers that have only the .proto files, reflection, or the SDK."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import tensorsift as ts
from tests.deploy.confine import online
from tests.deploy.engine import ROOT, TOOLS, run

MANUAL = (ROOT / "docs/wire-api.md").read_text()
#: Each grpcurl command, and the block after it, which is its output.
EXCHANGES = re.findall(r"```sh\n(grpcurl .*?)\n```\s*```(json|text)\n(.*?)\n```", MANUAL, re.DOTALL)
NEAREST = ["row 89999 at 1.5625", "row 89998 at 5.0625", "row 89997 at 10.5625"]


def documents(text):
    """The JSON values in `text`, with each etag blanked."""
    text = re.sub(r'"[0-9a-f]{24}"', '"etag"', text)
    found, decoder = [], json.JSONDecoder()
    while text := text.lstrip():
        value, end = decoder.raw_decode(text)
        found.append(value)
        text = text[end:]
    return found


def test_the_manual_shows_every_op(stack):
    assert len(EXCHANGES) == MANUAL.count("```sh\ngrpcurl ")
    commands = " ".join(command for command, _, _ in EXCHANGES)
    with ts.connect(stack.address) as c:
        assert [op for op in c.info().ops if f'{{"{op}": ' not in commands] == []


def test_each_grpcurl_command_prints_what_the_manual_says(stack, monkeypatch):
    monkeypatch.setenv("TENSORSIFT_SERVER", stack.address)
    for command, kind, expected in EXCHANGES:
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
        if kind == "json":
            assert documents(done.stdout) == documents(expected), (command, done.stderr)
        else:
            assert (done.stdout + done.stderr).split() == expected.split(), command


def test_the_go_client(stack, tmp_path):
    folder = shutil.copytree(ROOT / "examples/go", tmp_path / "src/example.com/search")
    run("buf", "generate", ROOT / "protos", cwd=folder)
    assert run("gofmt", "-l", folder / "main.go") == ""
    env = {
        "GO111MODULE": "off",
        "CGO_ENABLED": "0",
        "GOPATH": f"{tmp_path}:{TOOLS / 'debian/usr/share/gocode'}",
        "GOCACHE": str(TOOLS / "go-cache"),
    }
    *rows, error = run("go", "run", ".", "-server", stack.address, cwd=folder, env=env).splitlines()
    assert rows[:3] == NEAREST
    assert rows[3:] == [
        "ids [7] have years [2007]",
        "ids [24 25 99999] have years [2024 2000 2024]",
        "ids [100000]: INDEX_OUT_OF_BOUNDS",
    ]
    assert error.startswith("InvalidArgument INDEX_OUT_OF_BOUNDS: ")


def test_the_node_client(stack):
    folder = ROOT / "examples/node"
    run(*online("npm", "ci", "--no-audit", "--no-fund", "--ignore-scripts"), cwd=folder)
    *rows, error = run("node", "search.js", stack.address, cwd=folder).splitlines()
    assert rows == ["coffee scores 0.8", "tea scores 0.0", *NEAREST]
    assert error.startswith("INVALID_ARGUMENT INDEX_OUT_OF_BOUNDS: ")


SDK_SCRIPT = """
import importlib.util, sys
import google.protobuf, ml_dtypes, numpy as np, tensorsift as ts

absent = ["numba", "tensorsift_server", "tensorsift_kernels", "pandas", "pyarrow"]
assert not any(map(importlib.util.find_spec, absent))
x = np.arange(5_000_000, dtype=np.float32)
with ts.connect(sys.argv[1]) as c:
    stored = c.put("sdk", x, ttl=60)
    assert np.array_equal(c.get("sdk"), x)
    assert c.run(ts.topk(stored, 2))[1].tolist() == [4_999_999, 4_999_998]
    assert c.run(ts.where([True, False], np.ones(2, ml_dtypes.bfloat16), 3)).tolist() == [1, 3]
    docs = c.create_table("sdk docs", {"id": ["a", "b"], "vec": [[1.0], [-1.0]], "n": [None, 2]}, key="id")
    assert docs.search([1], where="n is None or n in ns", params={"ns": [2]})["n"].tolist() == [None, 2]
    c.drop_table("sdk docs")
    try:
        c.run(ts.gather(stored, [x.size]))
    except ts.InvalidArgument as error:
        print(error.reason, google.protobuf.__version__.partition(".")[0])
"""


@pytest.mark.parametrize("versions", ["lowest-direct", "highest"])
def test_the_sdk_alone(stack, tmp_path, versions):
    python, wheels_only = tmp_path / "bin/python", ["--only-binary=:all:", "--no-binary=tensorsift-client"]
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run(
        *online("uv", "pip", "install", "--python", python, "--resolution", versions),
        *wheels_only,
        ROOT / "client",
    )
    reason, major = run(python, "-I", "-c", SDK_SCRIPT, stack.address).split()
    assert reason == "INDEX_OUT_OF_BOUNDS"
    assert int(major) >= 7 if versions == "highest" else int(major) == 4
