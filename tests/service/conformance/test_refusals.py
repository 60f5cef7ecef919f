"""Invalid programs are refused, with a reason and a message that names the cause."""

import pytest

import tensorsift as ts
from tests.support.refusals import REFUSED, X


@pytest.mark.parametrize(("program", "reason", "words"), REFUSED, ids=[case[1] for case in REFUSED])
def test_refused(clients, program, reason, words):
    for client in [*clients.values()] * 2:
        with pytest.raises(ts.InvalidArgument) as caught:
            client.run(program)
        assert caught.value.reason == reason
        assert words in str(caught.value)


@pytest.mark.parametrize(
    "update",
    [
        lambda t: ts.scatter(t, [0, 9], 1),
        lambda t: ts.scatter_nd(t, [[0, 0], [0, 9]], 1),
        lambda t: ts.scatter_elements(t, [[0, 9]], 1),
    ],
)
def test_a_patch_names_a_bad_index_as_a_plain_scatter_does(c, update):
    table = c.put("t", X)
    with pytest.raises(ts.InvalidArgument) as plain:
        c.run(update(table))
    with pytest.raises(ts.InvalidArgument) as patch:
        c.put("t", update(table))
    assert str(patch.value) == str(plain.value)
    assert "is 9" in str(patch.value)
    assert c.stat("t").etag == table.etag
