"""`tensorsift show`, and the JSON of `ls` and `info`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from ml_dtypes import bfloat16

import tensorsift as ts
from tensorsift_server.cli.main import cli


@pytest.fixture
def command(c):
    def run(*arguments, status=0):
        result = CliRunner().invoke(cli, [*arguments, "--server", c.address], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.mark.parametrize(
    ("shape", "subscript"),
    [
        ((), ""),
        ((0, 3), ""),
        ((3, 4), "-1, ::-2"),
        ((5000,), ""),
        ((2, 5, 7, 40), ""),
        ((30, 4, 500), "[::-1, 2, 10:]"),
        ((30, 4, 50), "..., 3"),
    ],
)
def test_show_prints_what_numpy_prints(c, command, shape, subscript):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    c.put("x", x)
    part = np.asarray(eval(f"x[{subscript.strip('[]') or '...'}]", {"x": x}))
    facts, values = command("show", "x", "--slice", subscript).split("\n", 1)
    assert facts.startswith(f"x  int64  {list(shape)}")
    assert values == f"{part}\n"
    assert "..." not in command("show", "x", "--slice", subscript, "--all")
    assert json.loads(command("show", "x", "--slice", subscript, "--json"))["values"] == part.tolist()


@pytest.mark.filterwarnings("error")
def test_show_is_exact(c, command):
    tensors = {
        "f": np.float64([np.nan, -np.inf, -0.0, 0.1 + 0.2]),
        "u": np.uint64([2**64 - 1, 2**53 + 1]),
        "b": np.array([1.0078125, np.inf], bfloat16),
    }
    c.run(store=tensors)
    printed = {name: command("show", name).split("\n", 1)[1].strip("[]\n").split() for name in tensors}
    assert printed == {
        "f": ["nan", "-inf", "-0.", "0.30000000000000004"],
        "u": ["18446744073709551615", "9007199254740993"],
        "b": ["1.0078125", "inf"],
    }
    assert [json.loads(command("show", name, "--json"))["values"] for name in tensors] == [
        ["NaN", "-Infinity", -0.0, 0.1 + 0.2],
        [2**64 - 1, 2**53 + 1],
        [1.0078125, "Infinity"],
    ]


def test_show_explains_what_it_cannot_print(c, command):
    c.put("x", ts.full((2, 1 << 20), 1, "uint8"))
    c.create_table("t", {"id": [1]}, key="id")
    for arguments, words in [
        (["x", "--all"], "choose fewer with --slice"),
        (["x", "--slice", "0,0,0"], "has 3 items, and the tensor's rank is 2"),
        (["x", "--slice", "2"], "index 2 is out of bounds for an axis of 2"),
        *((["x", "--slice", bad], "neither an index nor a range") for bad in ("a", "::0", "1:2:3:4", ",1")),
        (["t"], "tensorsift table show"),
    ]:
        assert words in command("show", *arguments, status=1)
    assert command("show", "x", "--slice", f"0, {10**30}:").endswith("\n[]\n")


def test_ls_and_info_as_json(c, command):
    assert json.loads(command("ls", "--json")) == []
    handle = c.put('a "é"', np.ones((2, 3), "f4"), ttl=60)
    assert json.loads(command("ls", "--json")) == [
        {
            "name": 'a "é"',
            "dtype": "float32",
            "shape": [2, 3],
            "bytes": 24,
            "device": handle.device,
            "etag": handle.etag,
            "expires": handle.expires.isoformat(),
            "derived": {},
        }
    ]
    info = json.loads(command("info", "--json"))
    assert (info["address"], info["version"], info["durable"]) == (c.address, ts.__version__, False)
    assert info["devices"][0]["memory_by_use"]["stored"] == 24
