"""Access control: tokens, TLS, read-only servers, and the rule for listening beyond loopback."""

import asyncio
import codecs
import queue
import signal
import ssl
import subprocess
from pathlib import Path

import click
import grpc
import numpy as np
import pytest
from click.testing import CliRunner
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

import tensorsift as ts
import tensorsift_server
from tensorsift._shared.status import from_call_error
from tensorsift.v1 import service_pb2 as pb
from tensorsift.v1 import table_pb2, tensor_pb2
from tensorsift_server.cli.main import cli
from tensorsift_server.cli.options import address
from tensorsift_server.cli.serve import check_exposure
from tensorsift_server.rpc import auth
from tensorsift_server.rpc.auth import read_tokens
from tensorsift_server.rpc.server import Server as RpcServer
from tests.support import http
from tests.support.in_process import InProcess, in_event_loop
from tests.support.paths import PATHS, RawPipeline, connect, exchange
from tests.support.servers import Server, error_of, wait_until

TOKENS = "s3cret-all\ns3cret-read read\ns3cret-team write team/\ns3cret-guest read team/\n"
ONE = {"tensor": {"ints": [1]}}


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def stored(name):
    return {"stored": name}


def mentions(name):
    """Each way in which a program can mention a name, and whether it is a write."""
    node = {"op": {"nonzero": {"x": stored(name)}}, "outputs": ["at"]}
    return {
        "output": ({"outputs": [stored(name)]}, False),
        "operand": ({"nodes": [node], "outputs": [{"value": "at"}]}, False),
        "unused operand": ({"nodes": [node]}, False),
        "etag": ({"etags": {name: "stale"}}, False),
        "copy": ({"writes": [{"name": "team/copy", "value": stored(name)}]}, True),
        "create": ({"writes": [{"name": name, "value": ONE, "create_only": True}]}, True),
        "write": ({"writes": [{"name": name, "value": ONE}]}, True),
        "delete": ({"deletes": [name]}, True),
    }.items()


#: For each RPC and a name: its requests that mention the name, and whether each is a write.
REQUESTS = {
    "Apply": lambda name: [(pb.ApplyRequest(op={"nonzero": {"x": stored(name)}}), False)],
    "Run": lambda name: [(pb.RunRequest(**run), writes) for _, (run, writes) in mentions(name)],
    "RunStream": lambda name: [
        (pb.RunStreamRequest(header=run), writes) for _, (run, writes) in mentions(name)
    ],
    "Pipeline": lambda name: [(pb.RunRequest(**run), writes) for _, (run, writes) in mentions(name)],
    "Explain": lambda name: [(pb.ExplainRequest(run=run), writes) for _, (run, writes) in mentions(name)],
    "GetTensor": lambda name: [(pb.GetTensorRequest(name=name), False)],
    "ListTensors": lambda name: [(pb.ListTensorsRequest(prefix=name), False)],
    "GetServerInfo": lambda name: [(pb.GetServerInfoRequest(), False)],
}
ROWS = [{"name": "id", "tensor": {"ints": [1]}}, {"name": "vec", "tensor": {"shape": [1, 1], "floats": [1]}}]
#: For each RPC of TableService: its request's fields for a table, and whether it is a write.
TABLE_REQUESTS = {
    "CreateTable": (lambda name: {"table": name, "key": "id", "columns": ROWS}, True),
    "GetTable": (lambda name: {"table": name}, False),
    "ListTables": (lambda name: {"prefix": name}, False),
    "DropTable": (lambda name: {"table": name}, True),
    "UpsertRows": (lambda name: {"table": name, "columns": ROWS}, True),
    "WriteStream": (lambda name: {"upsert": {"table": name, "columns": ROWS}, "total_rows": 1}, True),
    "DeleteRows": (lambda name: {"table": name, "where": "True"}, True),
    "GetRows": (lambda name: {"table": name, "keys": ROWS[0]}, False),
    "ListRows": (lambda name: {"table": name}, False),
    "CountRows": (lambda name: {"table": name}, False),
    "SearchRows": (lambda name: {"table": name, "query": {"floats": [1]}}, False),
}
NAMELESS = {"GetServerInfo"}
#: The RPCs of gRPC's own services: a request, and whether it needs a token.
STANDARD = {
    "grpc.health.v1.Health/Check": (HealthCheckRequest(), False),
    "grpc.health.v1.Health/Watch": (HealthCheckRequest(), False),
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (
        ServerReflectionRequest(list_services=""),
        True,
    ),
}
#: The HTTP routes that are not methods. They need no token, and tell nothing of what is stored.
CONSOLE = Path(tensorsift_server.__file__).with_name("console")
OPEN_ROUTES = [
    "/healthz",
    *(f"/{file.name.removesuffix('index.html')}" for file in sorted(CONSOLE.iterdir())),
]
#: For each kind of token: its metadata, and the reason (None if allowed) for refusing a read inside team/,
#: a write inside, a read outside and a write outside.
REFUSALS = {
    "none": ([], ["NO_TOKEN"] * 4),
    "another scheme": ([("authorization", "Basic s3cret-all")], ["NO_TOKEN"] * 4),
    "two": (bearer("s3cret-all") * 2, ["NO_TOKEN"] * 4),
    "unknown": (bearer("s3cret-other"), ["UNKNOWN_TOKEN"] * 4),
    "part of one": (bearer("s3cret-al"), ["UNKNOWN_TOKEN"] * 4),
    "write": (bearer("s3cret-all"), [None] * 4),
    "read": (bearer("s3cret-read"), [None, "READ_TOKEN", None, "READ_TOKEN"]),
    "confined write": (bearer("s3cret-team"), [None, None, "OUTSIDE_PREFIX", "OUTSIDE_PREFIX"]),
    "confined read": (bearer("s3cret-guest"), [None, "READ_TOKEN", "OUTSIDE_PREFIX", "READ_TOKEN"]),
}


def on_each_listener(methods):
    """Pairs of a listener and a method that it serves."""
    return [
        (listener, method)
        for method in methods
        for listener in ("grpc", "local", *http.ENCODINGS * (method in http.METHODS))
    ]


def outcome(server, method, request, metadata=(), listener="grpc"):
    """The call's error, or None. ABORTED counts as success: some requests have failing preconditions."""
    try:
        if method != "Pipeline":
            exchange(server, listener, method, [request], metadata)
            return None
        with RawPipeline(server, listener, metadata) as stream:
            first = stream.reply(stream.start(request, program=1)).error
            if not (
                request.deletes or request.etags
            ):  # Prepared, and then compiled, it gets the same answer.
                again = {stream.reply(stream.start(program=1)).error.reason for _ in range(2)}
                assert again <= {first.reason, "NAME_EXISTS"}
                assert first.reason in ("", "NAME_EXISTS") or again == {first.reason}
            if first.reason:
                raise from_call_error(first)
    except ts.Error as error:
        return None if isinstance(error, ts.Conflict) else error
    return None


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    return tmp_path_factory.mktemp("access") / "tokens"


@pytest.fixture(scope="module")
def token_server(token_file):
    token_file.write_text(TOKENS)
    with Server("--device", "cpu", "--token-file", token_file, http=True) as server:
        yield server
        assert "s3cret" not in server.log()
        server.check_log()


@pytest.fixture
def owner(token_server):
    with ts.connect(token_server.address, token="s3cret-all") as client:
        yield client
        client.run(delete=[handle.name for handle in client.list()])


@pytest.fixture
def reload(token_server, token_file):
    def load(text):
        before = token_server.log()
        token_file.write_text(text)
        token_server.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: "tokens" in (new_lines := token_server.log()[len(before) :]) and new_lines)

    yield load
    load(TOKENS)


def test_the_tables_list_every_rpc_that_a_server_offers(server):
    reflection = ProtoReflectionDescriptorDatabase(server.channel)
    files = map(DescriptorPool(reflection).FindFileContainingSymbol, reflection.get_services())
    services = [service for file in files for service in file.services_by_name.values()]
    rpcs = {f"{service.full_name}/{method.name}" for service in services for method in service.methods}
    listed = {*STANDARD, *(f"tensorsift.v1.TensorService/{method}" for method in REQUESTS)}
    listed |= {f"tensorsift.v1.TableService/{method}" for method in TABLE_REQUESTS}
    assert listed <= rpcs
    for rpc in rpcs - listed:  # The health service's schema has more than its Python package serves.
        assert error_of(server.channel.unary_unary(f"/{rpc}"), b"").reason == "UNIMPLEMENTED", rpc


@in_event_loop
async def test_the_tables_list_every_http_route():
    server = RpcServer(InProcess().executor, auth.Access())
    server.bind_http("127.0.0.1", 0, None, [])
    server._http._socket.close()
    tested = {
        method for listener, method in on_each_listener(REQUESTS | TABLE_REQUESTS) if listener == "json"
    }
    assert server._http._router.routes.keys() == {*OPEN_ROUTES, *map(http.path_of, tested)}


@pytest.mark.parametrize("path", OPEN_ROUTES)
def test_the_console_and_healthz_are_the_same_for_every_kind_of_token(token_server, owner, path):
    wait_until(token_server.is_serving, 280)
    plain = http.send(token_server, "GET", path)
    owner.put("team/x", [7])
    for metadata, _ in REFUSALS.values():
        reply = http.send(token_server, "GET", path, headers=metadata)
        assert (reply.status, reply.body) == (200, plain.body)


@pytest.mark.parametrize("path", [*OPEN_ROUTES, *map(http.path_of, http.METHODS)])
def test_no_http_route_answers_another_site(token_server, path):
    verb, own = "GET" if path in OPEN_ROUTES else "POST", token_server.url
    port, allowed = own.rpartition(":")[2], [*bearer("s3cret-all"), ("Content-Type", "application/json")]
    foreign = [
        ("FOREIGN_ORIGIN", [("Origin", origin)])
        for origin in ("http://site.invalid", "null", "http://127.0.0.1:1", f"{own}.site.invalid", "")
    ]
    rebound = f"site.invalid:{port}"
    foreign += [
        ("FOREIGN_ORIGIN", [("Origin", own), ("Origin", "null")]),
        ("UNEXPECTED_HOST", [("Host", rebound), ("Origin", f"http://{rebound}")]),
        *(("UNEXPECTED_HOST", [("Host", host)]) for host in ("localhost.invalid", "127.0.0.1.invalid")),
    ]
    for reason, headers in foreign:
        for reply in (
            http.send(token_server, own, path, b"{}", allowed + headers) for own in (verb, "OPTIONS")
        ):
            assert (reply.status, reply.error().reason) == (403, reason), headers
            assert not any(name.lower().startswith("access-control") for name in reply.headers)
    assert http.send(token_server, verb, path, b"{}", [*allowed, ("Origin", own)]).status != 403
    if verb == "POST":  # What a page may send with no preflight.
        for simple in ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data", None):
            headers = bearer("s3cret-all") + [("Content-Type", simple)] * bool(simple)
            assert http.send(token_server, verb, path, b"{}", headers).status == 415
        assert (
            http.send(token_server, "GET", f"{path}?encoding=json&message={{}}", None, allowed).status == 405
        )


@pytest.mark.parametrize("kind", REFUSALS)
@pytest.mark.parametrize("rpc", STANDARD)
def test_health_needs_no_token_and_reflection_needs_any(token_server, rpc, kind):
    (request, needs_token), (metadata, refusals) = STANDARD[rpc], REFUSALS[kind]
    replies = token_server.channel.unary_stream(f"/{rpc}")(request.SerializeToString(), metadata=metadata)
    if needs_token and refusals[0]:
        assert error_of(next, replies).reason == refusals[0]
    else:
        assert next(replies)
    replies.cancel()


@pytest.mark.parametrize("kind", REFUSALS)
@pytest.mark.parametrize(("listener", "method"), on_each_listener(REQUESTS))
def test_every_rpc_against_every_kind_of_token(token_server, owner, listener, method, kind):
    metadata, refusals = REFUSALS[kind]
    if (listener, kind) == ("local", "two"):  # Its header has one value, which is then no token.
        refusals = REFUSALS["unknown"][1]
    for outside, name in enumerate(["team/x", "teamx"]):
        for request, writes in REQUESTS[method](name):
            etag = owner.put(name, [7]).etag
            error = outcome(token_server, method, request, metadata, listener)
            expected = refusals[2 * (outside and method not in NAMELESS) + writes]
            assert (error and error.reason) == expected, request
            if error:
                assert isinstance(error, ts.Unauthenticated | ts.PermissionDenied)
                assert owner.stat(name).etag == etag
                owner.delete(name)  # The refusal must not tell whether the name exists.
                assert outcome(token_server, method, request, metadata, listener).args == error.args


@pytest.mark.parametrize(("listener", "method"), on_each_listener(TABLE_REQUESTS))
def test_every_rpc_of_tables_against_every_kind_of_token(token_server, owner, listener, method):
    fields, writes = TABLE_REQUESTS[method]
    for outside, name in enumerate(["team/x", "teamx"]):
        request = getattr(table_pb2, f"{method}Request")(**fields(name))
        for kind, (metadata, refusals) in REFUSALS.items():
            expected = (
                REFUSALS["unknown"][1][0]
                if (listener, kind) == ("local", "two")
                else refusals[2 * outside + writes]
            )
            etag = owner.create_table(name, {"id": [1], "vec": [[1.0]]}, key="id")["vec"].etag
            error = outcome(token_server, method, request, metadata, listener)
            assert (error and error.reason) == expected, kind
            assert not error or owner.table(name)["vec"].etag == etag
            owner.run(delete=[handle.name for handle in owner.list()])
            assert not error or outcome(token_server, method, request, metadata, listener).args == error.args


def test_a_confined_token_sees_only_its_own_tables(token_server, owner):
    for name in "a", "team/a", "team0":
        owner.create_table(name, {"id": [1]}, key="id")
    with ts.connect(token_server.address, token="s3cret-team") as team:
        assert team.list_tables() == team.list_tables("te") == ["team/a"]


def test_a_confined_token_sees_only_its_own_names(token_server, owner):
    owner.run(store=dict.fromkeys(["a", "team", "team.", "team/a", "team/b", "team0", "z"], 1))

    def page(**fields):
        reply = token_server.stub.ListTensors(
            pb.ListTensorsRequest(**fields), metadata=bearer("s3cret-guest")
        )
        return [tensor.name for tensor in reply.tensors], reply.next_page_token

    for prefix in ("", "te", "team/"):
        for after in ("", "a", "team"):
            assert page(prefix=prefix, page_token=after, page_size=1) == (["team/a"], "team/a")
        assert page(prefix=prefix, page_token="team/a", page_size=1) == (["team/b"], "")
        assert page(prefix=prefix, page_token="team0") == ([], "")
    with ts.connect(token_server.address, token="s3cret-team") as team:
        assert team.info().devices[0].memory_used == 0 < owner.info().devices[0].memory_used
    confined, whole = (
        http.call(token_server, "GetServerInfo", {}, bearer(token))
        for token in ("s3cret-team", "s3cret-read")
    )
    assert whole.keys() - confined.keys() == {"calls"}
    assert whole["devices"][0].keys() - confined["devices"][0].keys() == {"memoryUsed", "memoryByUse"}
    found = http.call(token_server, "ListTensors", {"contains": "a"}, bearer("s3cret-guest"))
    assert [tensor["name"] for tensor in found["tensors"]] == ["team/a", "team/b"]


def test_request_ids_belong_to_their_token_and_outlast_a_reload(token_server, owner, reload):
    request = pb.RunRequest(writes=[{"name": "team/x", "value": ONE}], request_id="same")

    def etag(token):
        return token_server.stub.Run(request, metadata=bearer(token)).writes[0].etag

    first = etag("s3cret-all")
    assert etag("s3cret-team") != first
    reload("s3cret-new\n" + TOKENS)
    assert etag("s3cret-all") == first


@pytest.mark.parametrize("token", ["s3cret-other", "s3cret-read", "s3cret-team"])
def test_a_stream_is_refused_before_any_of_its_data(token_server, token):
    messages = queue.Queue()
    if token != "s3cret-other":
        messages.put(upload_header("x", 1 << 50))
    replies = token_server.stub.RunStream(iter(messages.get, None), metadata=bearer(token), timeout=20)
    assert isinstance(error_of(list, replies), ts.Unauthenticated | ts.PermissionDenied)
    messages.put(None)


def upload_header(name, nbytes):
    data = {"name": "in", "streamed": True, "tensor": {"dtype": tensor_pb2.DTYPE_UINT8, "shape": [nbytes]}}
    return pb.RunStreamRequest(
        header={"inputs": [data], "writes": [{"name": name, "value": {"value": "in"}}]}
    )


def test_a_revoked_token_cannot_finish_its_upload(token_server, owner, reload):
    messages = queue.Queue()
    messages.put(upload_header("team/x", 1 << 20))
    replies = token_server.stub.RunStream(iter(messages.get, None), metadata=bearer("s3cret-team"))
    wait_until(lambda: owner.info().devices[0].memory_used > 1 << 20)
    reload("s3cret-all")
    messages.put(pb.RunStreamRequest(chunk={"data": bytes(1 << 20)}))
    messages.put(None)
    assert error_of(list, replies).reason == "UNKNOWN_TOKEN"
    assert owner.list() == []


@pytest.mark.parametrize("path", PATHS[1:])
def test_an_open_stream_follows_its_token(token_server, owner, reload, path):
    def reasons():
        return [stream.reply(stream.start(program=number)).error.reason for number in (1, 1, 2)]

    owner.put("team/x", [7])
    with (
        RawPipeline(token_server, path, bearer("s3cret-team")) as stream,
        connect(token_server, path, token="s3cret-team") as c,
    ):
        stream.run(pb.RunRequest(outputs=[stored("team/x")]), program=1)
        stream.run(pb.RunRequest(writes=[{"name": "team/y", "value": ONE}]), program=2)
        assert (reasons(), c.get("team/x")) == ([""] * 3, 7)
        reload("s3cret-all\ns3cret-team read team/")
        assert reasons() == ["", "", "READ_TOKEN"]
        reload("s3cret-all\ns3cret-team write other/")
        assert reasons() == ["OUTSIDE_PREFIX"] * 3
        reload("s3cret-all")
        assert stream.reply(stream.start(program=1)).error.reason == "UNKNOWN_TOKEN"
        while stream.read():
            pass
        assert stream.is_draining
        for call in (lambda: c.get("team/x"), lambda: c.put("team/x", 1)) * 2:
            with pytest.raises(ts.Unauthenticated) as caught:
                call()
            assert caught.value.request_id is None
        reload(TOKENS)
        assert c.get("team/x") == 7


def test_sighup_replaces_the_tokens_unless_the_file_is_bad(token_server, reload):
    def accepted(token):
        return not outcome(token_server, "GetServerInfo", pb.GetServerInfoRequest(), bearer(token))

    assert "reloaded 1 tokens" in reload("s3cret-new")
    for bad in ("", "s3cret-all\ns3cret-a s3cret-b"):
        assert "keeping the old tokens" in reload(bad)
        assert accepted("s3cret-new")
        assert not accepted("s3cret-all")


def test_a_poll_does_not_undo_a_reload_that_overtakes_it(tmp_path, monkeypatch):
    def read_and_be_overtaken(path):
        monkeypatch.undo()
        old = path.read_bytes()
        path.write_text("new")
        access.reload()
        return old

    (tmp_path / "tokens").write_text("old")
    access = auth.Access(tmp_path / "tokens")
    asyncio.run(access.watch())
    monkeypatch.setattr(auth, "_read", read_and_be_overtaken)
    asyncio.run(access.watch())
    with pytest.raises(ts.Unauthenticated):
        access.authenticate(lambda: ["Bearer old"])


def test_a_mounted_secret_is_followed_without_a_signal(serve, tmp_path):
    def mount(text):
        """Replace the file as the kubelet does, by swapping a symlink to the folder that holds it."""
        (version := tmp_path / f"..{len(list(tmp_path.iterdir()))}").mkdir()
        (version / "tokens").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    def accepted():
        return {token for token in "abc" if not outcome(server, "GetServerInfo", request, bearer(token))}

    mount("a\nb")
    (tmp_path / "tokens").symlink_to("..data/tokens")
    server, request = serve("--token-file", tmp_path / "tokens"), pb.GetServerInfoRequest()
    with ts.connect(server.address, token="a") as client:
        client.put("t", ts.full(128 << 20, 1, "uint8"))
    asked = pb.RunStreamRequest(header={"outputs": [stored("t")]})
    next(download := server.stub.RunStream(iter([asked]), metadata=bearer("a")))
    for text, left in [("b\nc", {"b", "c"}), ("c raed\na", {"c"}), ("# nobody", set()), ("b", {"b"})]:
        mount(text)
        wait_until(lambda: accepted() == left)  # noqa: B023
    assert error_of(list, download).reason == "UNKNOWN_TOKEN"


def test_sighup_is_ignored_with_no_token_file(server):
    server.process.send_signal(signal.SIGHUP)
    assert server.client.info().devices
    assert server.process.poll() is None


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_the_token_file_as_notepad_saves_it(tmp_path, mark, encoding):
    text = (
        "a#1\r\n\r\n# Reports\r\n b\tRead \r\nc write équipe 2/  # Paris\r\nd read x/\r\ne write #ops #1/ #"
    )
    (path := tmp_path / "tokens").write_bytes(mark + text.encode(encoding))
    assert {token: (grant.writes, grant.prefix) for token, grant in read_tokens(path).items()} == {
        "a#1": (True, ""),
        "b": (False, ""),
        "c": (True, "équipe 2/"),
        "d": (False, "x/"),
        "e": (True, "#ops #1/"),
    }


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b"# s3cret\n", "no tokens"),
        (b"a\nread s3cret\n", "line 2 starts with read or write"),
        (b"s3cret\nread\n", "line 2 starts with read or write"),
        ("a read b\u2028s3cret".encode(), "prefix on line 1"),
        (b"s3cret team/", "second word of line 1"),
        (b"s3cret read\ns3cret", "line 2 is on an earlier line"),
        ("s3cret\u200b".encode(), "line 1 is not printable"),
        (b"a read b\ts3cret", "prefix on line 1"),
        ("s3cret read équipe".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_bad_token_file_is_explained_without_its_text(tmp_path, content, problem):
    if content:
        (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(ts.InvalidArgument, match=problem) as raised:
        read_tokens(tmp_path / "tokens")
    assert "s3cret" not in str(raised.value).replace(str(tmp_path), "")


def test_a_read_only_server_serves_what_it_loaded_and_refuses_every_write(tmp_path):
    np.save(tmp_path / "x.npy", [7])
    with Server("--device", "cpu", "--read-only", "--load", tmp_path / "x.npy", http=True) as server:
        assert server.client.info().read_only
        for listener, method in on_each_listener(REQUESTS):
            for request, writes in REQUESTS[method]("x"):
                error = outcome(server, method, request, (), listener)
                assert (error and error.reason) == ("READ_ONLY" if writes else None), request
        assert server.client.get("x").tolist() == [7]


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "example.invalid", "127.0.0.1.invalid"])
def test_listening_beyond_loopback_needs_a_choice(host):
    listen = address(f"{host}:1")
    with pytest.raises(click.ClickException, match="--token-file or --tls-client-ca, or --no-auth"):
        check_exposure(listen, authenticates=False, no_auth=False)
    check_exposure(listen, authenticates=True, no_auth=False)
    check_exposure(listen, authenticates=False, no_auth=True)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder of certificates and keys: an authority, its server and client, and a self-signed stranger."""
    folder = tmp_path_factory.mktemp("pem")

    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)

    for name in ("ca", "stranger", "server", "client"):
        signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE" * (name in ("server", "client"))
        openssl(
            f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt {signed}"
        )
    openssl("pkey -in server.key -aes128 -passout pass:secret -out locked.key")
    for path in map(folder.joinpath, ("ca.crt", "server.crt", "server.key")):  # As Notepad would save them.
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    return folder


def command(line):
    return CliRunner().invoke(cli, line.split())


def cannot_connect(server, **options):
    with ts.connect(server.address, timeout=1, **options) as client, pytest.raises(ts.Error) as raised:
        client.list()
    return raised.value.reason in ("UNAVAILABLE", "DEADLINE_EXCEEDED")


def over_https(server, authority="ca.crt", identity=None, metadata=()):
    """The HTTP status of a listing, or None if there is no connection."""
    context = ssl.create_default_context(cafile=authority) if authority else None
    if identity:
        context.load_cert_chain(f"{identity}.crt", f"{identity}.key")
    headers = [*metadata, ("Content-Type", "application/json")]
    try:
        return http.send(server, "POST", http.path_of("ListTensors"), b"{}", headers, context).status
    except OSError:
        return None


def test_tls_with_tokens(pem, monkeypatch, rng):
    monkeypatch.chdir(pem)
    (pem / "tokens").write_text(TOKENS)
    flags = "--device cpu --tls-cert server.crt --tls-key server.key --token-file tokens"
    with Server(*flags.split(), http=True) as server:
        with ts.connect(server.address, token="s3cret-all", tls="ca.crt") as client:
            table = rng.integers(0, 255, 20 << 20, np.uint8)
            client.put("table", table)
            assert np.array_equal(client.get("table"), table)
            client.put("part", client["table"][: 4 << 20])
        assert "table" in command(f"ls --server {server.address} --tls-ca ca.crt --token s3cret-read").output
        https, asked = ssl.create_default_context(cafile="ca.crt"), pb.RunRequest(outputs=[stored("part")])
        headers = [*bearer("s3cret-read"), ("Content-Type", "application/proto")]
        reply = http.send(server, "POST", http.path_of("Run"), asked.SerializeToString(), headers, https)
        assert pb.RunResponse.FromString(reply.body).outputs[0].data == table[: 4 << 20].tobytes()
        assert server.url.startswith("https://")
        assert (over_https(server, metadata=bearer("s3cret-read")), over_https(server)) == (200, 401)
        assert over_https(server, None) is over_https(server, "stranger.crt") is None
        assert cannot_connect(server, token="s3cret-all")
        assert cannot_connect(server, token="s3cret-all", tls="stranger.crt")
        server.check_log()
    with pytest.raises(ts.InvalidArgument, match="not a PEM file"):
        ts.connect(server.address, tls="tokens")


def test_mutual_tls(pem, monkeypatch):
    monkeypatch.chdir(pem)

    def credentials(name):
        files = "ca.crt", f"{name}.key", f"{name}.crt"
        return grpc.ssl_channel_credentials(*((pem / f).read_text("utf-8-sig").encode() for f in files))

    flags = "--device cpu --tls-cert server.crt --tls-key server.key --tls-client-ca ca.crt"
    with Server(*flags.split(), http=True) as server:
        with ts.connect(server.address, tls=credentials("client")) as client:
            client.put("table", [1])
        flags = "--tls-ca ca.crt --client-cert client.crt --client-key client.key"
        assert "table" in command(f"ls --server {server.address} {flags}").output
        wait_until(lambda: command(f"health --server {server.address} {flags}").output == "ok\n", 280)
        assert [over_https(server, identity=name) for name in ("client", "stranger", None)] == [
            200,
            None,
            None,
        ]
        assert cannot_connect(server, tls="ca.crt")
        assert cannot_connect(server, tls=credentials("stranger"))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--tls-cert server.crt", "both --tls-cert and --tls-key"),
        ("--tls-client-ca ca.crt", "both --tls-cert and --tls-key"),
        ("--tls-cert absent --tls-key server.key", "cannot read absent"),
        ("--tls-cert server.key --tls-key server.crt", "server.key is not a PEM file of certificates"),
        ("--tls-cert server.crt --tls-key client.key", "client.key is not a usable PEM private key"),
        ("--tls-cert server.crt --tls-key locked.key", "locked.key is encrypted"),
        ("--tls-cert server.crt --tls-key server.key --tls-client-ca ca.key", "ca.key is not a PEM file"),
        # TLS authenticates no client. The files are absent, so this cannot listen even if the rule breaks.
        ("--tls-cert absent --tls-key absent --listen 0.0.0.0:0", "reached from other machines"),
        ("--tls-cert absent --tls-key absent --http-listen 0.0.0.0:0", "reached from other machines"),
        ("--http-host name", "--http-listen, which is not given"),
    ],
)
def test_a_server_that_cannot_be_secured_says_why_in_one_line(pem, monkeypatch, flags, problem):
    monkeypatch.chdir(pem)
    result = command(f"serve {flags}")
    assert result.exit_code == 1
    assert problem in result.output
    assert result.output.count("\n") == 1
