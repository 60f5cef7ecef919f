"""The image, as docker-compose.yml runs it: confinement, durability, monitoring and TLS."""

import json
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request

import grpc
import numpy as np
import pytest
import yaml

import tensorsift as ts
from tests.deploy.engine import ROOT, Stack, run
from tests.support.servers import wait_until

INFO = "/tensorsift.v1.TensorService/GetServerInfo"


def fetch(address, path, body=None, headers=(), tls=None):
    url = f"{'https' if tls else 'http'}://{address}{path}"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **dict(headers)})
    with urllib.request.urlopen(request, timeout=30, context=tls) as reply:
        return reply.read().decode()


def messages(stack):
    lines = stack.log().splitlines()
    return [json.loads(line)["message"] for line in lines if line and not line.startswith("listening on ")]


def test_the_container_is_confined_and_compiles_nothing(stack):
    found = stack.engine.inspect(stack.container)
    assert found["HostConfig"]["ReadonlyRootfs"]
    assert stack.engine("exec", stack.container, "id", "-u").strip() == "10001"
    published = [port for bindings in found["HostConfig"]["PortBindings"].values() for port in bindings]
    assert [port["HostIp"] for port in published] == ["127.0.0.1"] * 3
    with ts.connect(stack.address) as c:
        info = c.info()
    assert info.durable
    assert info.devices[0].memory_limit == 1 << 30
    assert "every kernel is ready" in messages(stack)
    assert not any("compiling" in message for message in messages(stack))


def test_the_image_serves_http_and_has_the_whole_console(stack):
    assert fetch(stack.http, "/healthz") == "ok\n"
    assert json.loads(fetch(stack.http, INFO, b"{}", {"Host": "server:8080"}))["durable"]
    for file in (ROOT / "server/tensorsift_server/console").iterdir():
        assert fetch(stack.http, "/" + file.name.removesuffix("index.html")) == file.read_text()


def test_a_tensor_outlives_its_container(stack, rng):
    x = rng.standard_normal((3000, 1000), np.float32)
    with ts.connect(stack.address) as c:
        etag = c.put("kept", x).etag
        np.testing.assert_array_equal(c.run(ts.topk(c["kept"], 3)[1]), np.argsort(-x, kind="stable")[:, :3])
    first = stack.container
    stack.compose("stop", "server")
    assert stack.engine.inspect(first)["State"]["ExitCode"] == 0
    stack.up("--force-recreate")
    assert stack.container != first
    with ts.connect(stack.address) as c:
        assert c.stat("kept").etag == etag
        np.testing.assert_array_equal(c.get("kept"), x)
        c.delete("kept")
    scraped = fetch(stack.metrics, "/metrics")
    assert 'tensorsift_call_seconds_count{device="cpu",method="Pipeline",op="delete"} 1.0' in scraped


def test_a_kernel_that_the_image_lacks_is_compiled_once(stack, tmp_path):
    folders = stack.engine("exec", stack.container, "sh", "-c", "du -sb /opt/kernels/*/*/*").splitlines()
    smallest = min(map(str.split, folders), key=lambda pair: int(pair[0]))[1]
    (tmp_path / "empty").mkdir(0o755)
    hiding = {"services": {"server": {"volumes": [f"{tmp_path / 'empty'}:{smallest}:ro"]}}}
    (tmp_path / "hide.json").write_text(json.dumps(hiding))
    with Stack(stack.engine, tmp_path / "hide.json") as other:
        for compiles in (True, False):
            other.up("--force-recreate")
            assert any("compiling" in message for message in messages(other)) == compiles


def test_the_demo_runs_as_a_sidecar_on_the_socket(stack):
    stack.compose("--profile", "demo", "up", "--detach", "--no-deps", "--no-build", "demo")
    demo = stack.compose("ps", "--all", "--quiet", "demo").strip()
    assert stack.engine("wait", demo).strip() == "0", stack.compose("logs", "demo")
    assert "results equal NumPy's" in stack.compose("logs", "demo")
    assert stack.engine.inspect(demo)["HostConfig"]["NetworkMode"] == "none"
    assert re.search(r'name="re\w+\.shared_\w+"} [1-9]', fetch(stack.metrics, "/metrics"))


def test_prometheus_has_data_for_every_query_of_the_dashboard(stack):
    stack.compose("--profile", "monitoring", "up", "--detach", "--no-build", "prometheus")
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/tensorsift.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert queries

    def api(path, **parameters):
        reply = fetch(stack.prometheus, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        return json.loads(reply)["data"]

    def is_ready():
        try:
            return fetch(stack.prometheus, "/-/ready")
        except OSError:
            return False

    def has_data(query):
        series = api("query", query=query.replace("$__rate_interval", "1m"))["result"]
        return any(sample["value"][1] != "NaN" for sample in series)

    wait_until(is_ready)
    deadline = time.monotonic() + 90
    with ts.connect(stack.address) as c:
        while empty := [query for query in queries if not has_data(query)]:
            assert time.monotonic() < deadline, empty
            c.run(ts.topk(c.put("watched", np.ones(1 << 20, np.float32), ttl=60), 3))
            with pytest.raises(ts.NotFound):
                c.get("absent")
            time.sleep(1)

    # A rule that names a metric which does not exist would never fire.
    exported = set(api("label/__name__/values"))
    (group,) = api("rules")["groups"]
    assert set(re.findall(r"tensorsift_\w+", " ".join(rule["query"] for rule in group["rules"]))) <= exported


def kubernetes_pod():
    return yaml.safe_load((ROOT / "deploy/kubernetes/statefulset.yaml").read_text())["spec"]["template"][
        "spec"
    ]


def as_in_kubernetes(folder):
    """A compose override with the arguments, variables and secret of the manifest's container."""
    pod = kubernetes_pod()
    (container,) = pod["containers"]
    (secret,) = (volume["name"] for volume in pod["volumes"] if "secret" in volume)
    server = {
        "command": container["args"],
        "environment": {variable["name"]: variable["value"] for variable in container["env"]},
        "volumes": [
            f"{folder}:{mount['mountPath']}:ro"
            for mount in container["volumeMounts"]
            if mount["name"] == secret
        ],
    }
    (path := folder.with_name("pod.json")).write_text(json.dumps({"services": {"server": server}}))
    return path


@pytest.mark.parametrize(
    "override", [lambda _: "docker-compose.secure.yml", as_in_kubernetes], ids=["compose", "pod"]
)
def test_tokens_and_tls_as_the_docs_set_them_up(engine, tmp_path, override):
    page = (ROOT / "docs/deploy.md").read_text()
    script = re.search(r"```sh\n(mkdir -p secrets.*?)\nTENSORSIFT_SECRETS=", page, re.DOTALL)[1]
    run("bash", "-euc", script, cwd=tmp_path)
    folder = tmp_path / "secrets/server"
    tls = grpc.ssl_channel_credentials((folder / "ca.pem").read_bytes())
    with Stack(engine, override(folder), TENSORSIFT_SECRETS=folder) as secure:
        secure.up()
        address, token = secure.address, (tmp_path / "secrets/token").read_text().strip()
        with ts.connect(address, tls=tls, token=token) as c:
            assert c.put("x", [1, 2]).shape == (2,)
        https = ssl.create_default_context(cafile=folder / "ca.pem")
        (container,) = kubernetes_pod()["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
            assert (probe["scheme"], ports[probe["port"]]) == ("HTTPS", 8080)
            assert fetch(secure.http, probe["path"], headers={"Host": "192.0.2.7:8080"}, tls=https) == "ok\n"
        host = "tensorsift.default.svc" if override is as_in_kubernetes else "localhost"
        assert "version" in fetch(
            secure.http, INFO, b"{}", {"Authorization": f"Bearer {token}", "Host": host}, https
        )
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(secure.http, INFO, b"{}", tls=https)
        with ts.connect(address, tls=tls) as c, pytest.raises(ts.Unauthenticated):
            c.get("x")
        with ts.connect(address, token=token) as c, pytest.raises(ts.Unavailable):
            c.get("x")
