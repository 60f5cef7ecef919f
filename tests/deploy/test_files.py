"""Static checks of the deployment's files, which need no container."""

import json

import yaml

from tests.deploy.engine import HERE, ROOT, run

DEPLOY = ROOT / "deploy"


def test_hadolint():
    run("hadolint", DEPLOY / "Dockerfile")


def test_the_manifests_fit_the_kubernetes_schema():
    manifests = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
    assert run("kubernetes-validate", "--strict", *manifests).count(" passed ") == len(manifests) == 2


def test_the_prometheus_configuration():
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_each_alert_fires_when_it_should():
    run("promtool", "test", "rules", HERE / "alerts_test.yml")
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    cases = (HERE / "alerts_test.yml").read_text()
    assert [rule["alert"] for rule in group["rules"] if rule["alert"] not in cases] == []


def test_every_profile_is_valid_and_publishes_on_loopback_only():
    config = json.loads(run("docker-compose", "--profile", "*", "config", "--format", "json", cwd=ROOT))
    assert {"server", "gpu", "demo", "prometheus", "grafana"} <= config["services"].keys()
    hosts = {port["host_ip"] for service in config["services"].values() for port in service.get("ports", [])}
    assert hosts == {"127.0.0.1"}


def test_the_ray_profile_publishes_none_of_rays_ports():
    config = json.loads(run("docker-compose", "--profile", "ray", "config", "--format", "json", cwd=ROOT))
    services = config["services"]
    assert config["networks"]["ray"]["internal"]
    assert services["ray-worker"]["deploy"]["replicas"] > int(services["gateway"]["command"][-1])  # A spare.
    for name in ("ray-head", "ray-worker"):
        assert "ports" not in services[name]
        assert list(services[name]["networks"]) == ["ray"]
    assert {port["target"] for port in services["gateway"]["ports"]} == {50051, 8080, 9464}
    for name in ("ray-head", "ray-worker", "gateway"):  # Without the same token, no node starts.
        assert "ray-token" in [volume["source"] for volume in services[name]["volumes"]]


def test_the_dashboard_reads_the_provisioned_source():
    provisioned = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text())
    panels = json.loads((DEPLOY / "grafana/dashboards/tensorsift.json").read_text())["panels"]
    assert {panel["datasource"]["uid"] for panel in panels} == {provisioned["datasources"][0]["uid"]}
