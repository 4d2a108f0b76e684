"""The Compose file and the image. No container runs: their commands run directly on this host."""

import json
import os
import re
import ssl
from pathlib import Path

import httpx
import pytest
import yaml

from preflight.model.toml_files import read_toml
from preflight_cli.shipped import FOLDER as SHIPPED
from tests.support import postgres as database
from tests.support.messages import mentions
from tests.support.processes import BIN, LISTENING, REPO, free_port, require, run, wait_for
from tests.support.tokens import token_command

DOCKERFILE = (REPO / "deploy/Dockerfile").read_text()
PASSWORDS = {"POSTGRES_PASSWORD": database.PASSWORD, "GRAFANA_PASSWORD": "another"}


def compose_config(folder, variables):
    require("docker-compose")
    (folder / "env").write_text("".join(f"{key}={value}\n" for key, value in variables.items()))
    files = "--file", REPO / "docker-compose.yml", "--env-file", folder / "env"
    command = "docker-compose", *files, "--profile", "monitoring"
    return run("env", "-i", "PATH=/usr/local/bin:/usr/bin:/bin", *command, "config")


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    done = compose_config(tmp_path_factory.mktemp("compose"), PASSWORDS | {"NODES": "n[001-002]"})
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


@pytest.mark.parametrize("missing", PASSWORDS)
@pytest.mark.slow
def test_no_password_has_a_default(tmp_path, missing):
    done = compose_config(tmp_path, PASSWORDS | {missing: ""})
    assert done.returncode != 0
    assert mentions(done.stderr, missing, ".env")


@pytest.mark.slow
def test_ports_are_on_loopback_and_what_is_mounted_exists(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [str(port).count("127.0.0.1") for port in ports] == [1, 1, 1]
    volumes = (volume for service in services.values() for volume in service.get("volumes", ()))
    sources = [volume.partition(":")[0] for volume in volumes if volume.startswith("/")]
    assert [(REPO / source).exists() for source in sources] == [True] * 3


def test_nothing_allows_plain_http_and_only_the_first_run_sees_the_authoritys_key(services):
    assert "INSECURE" not in yaml.dump(services)
    assert not re.search("^ENV .*INSECURE", DOCKERFILE, re.M)
    mounts = {name: service.get("volumes", ()) for name, service in services.items()}
    assert [name for name in mounts if any(v[:5] == "site:" for v in mounts[name])] == ["first-run"]
    for volume in mounts["first-run"]:  # or it would belong to root
        assert mentions(DOCKERFILE, volume.split(":")[1])


def test_the_servers_image_is_not_run_as_root_and_the_context_has_every_source():
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2]  # which Compose builds
    assert re.findall(r"^USER (.*)", last_stage, re.M) == ["10001:10001"]
    project = read_toml(REPO / "pyproject.toml")
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = ["pyproject.toml", project["project"]["readme"], *wheel["packages"]]
    shipped = (file for file in SHIPPED.iterdir() if file.is_symlink())
    needed += [str(file.resolve().relative_to(REPO)) for file in shipped]
    needed += [*wheel["shared-scripts"], *re.findall(r"/src/(\S+)", DOCKERFILE)]
    included = re.findall(r"^!(.*)", (REPO / ".dockerignore").read_text(), re.M)
    assert [p for p in needed if not any(f"{p}/".startswith(f"{ok}/") for ok in included)] == []
    assert [path for path in needed if not (REPO / path).exists()] == []


@pytest.mark.slow
def test_a_first_start_gives_the_agent_and_prometheus_tokens_that_work(
    services, postgres, processes, tmp_path
):
    require("promtool")
    port, name = free_port(), postgres.empty_database().rpartition("/")[2]
    programs = Path(database.program("pg_isready")).parent
    host_values = {
        "db:5432/preflight": f"127.0.0.1:{postgres.port}/{name}",
        "server:8420": f"127.0.0.1:{port}",
        "0.0.0.0": "127.0.0.1",
        "8420": str(port),
        "5432": str(postgres.port),
        "/tokens": str(tmp_path),
        "/site": str(tmp_path / "site"),
    }

    def on_host(text):
        return re.sub(
            "|".join(map(re.escape, host_values)), lambda found: host_values[found[0]], text
        )

    def service_command(service):
        entry = services[service]
        words = [*entry.get("entrypoint", ["preflight"]), *entry["command"]]
        env = {key: on_host(value) for key, value in entry["environment"].items()}
        path = f"{BIN}:{REPO}/deploy/containers:{programs}:/usr/bin:/bin"
        return list(map(on_host, words)), env | {"PATH": path}

    def is_healthy(service):
        words = map(on_host, services[service]["healthcheck"]["test"][1:])
        return run(*words, env={"PATH": env["PATH"]}).returncode == 0

    for volume in ("agent", "prometheus", "server", "site"):
        (tmp_path / volume).mkdir()
    first_run, env = service_command("first-run")
    assert is_healthy("db")
    assert not is_healthy("server")
    done = run(*first_run, env=env)
    assert done.returncode == 0, done.stderr
    bundle = json.loads((tmp_path / "site/etc/preflight/bundle.json").read_text())
    assert list(bundle["tokens"]) == ["n001", "n002"]
    assert sorted(os.listdir(tmp_path / "server")) == ["ca.pem", "server.key", "server.pem"]
    assert "pf_" not in done.stdout + done.stderr

    # A second start replaces only a token that is no longer valid.
    token_file = tmp_path / "prometheus/token"
    token_command("revoke", "-", stdin=token_file.read_text(), env=env)
    again = run(*first_run, env=env).stdout
    assert re.findall("^Wrote .*?(/.*)", again, re.M) == [str(token_file)]

    command, env = service_command("server")
    processes.start("server", *command, env=env).wait_for_output(LISTENING)
    assert is_healthy("server")
    command, env = service_command("agent")
    processes.start("agent", *command, env=env)

    for file in ("prometheus.yml", "alerts.yml"):
        (tmp_path / file).write_text(on_host((REPO / "deploy/prometheus" / file).read_text()))
    checked = run("promtool", "check", "config", tmp_path / "prometheus.yml")
    assert checked.returncode == 0, checked.stderr
    (job,) = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    assert job["authorization"]["credentials_file"] == str(token_file)
    with httpx.Client(
        verify=ssl.create_default_context(cafile=job["tls_config"]["ca_file"]),
        base_url=f"{job['scheme']}://{job['static_configs'][0]['targets'][0]}",
        headers={"Authorization": f"Bearer {token_file.read_text().strip()}"},
        trust_env=False,
        timeout=30,
    ) as reader:
        assert reader.get("/metrics").status_code == 200
        nodes = wait_for(lambda: reader.get("/api/v1/nodes").json()["nodes"], "a report", 90)
        token = {"Authorization": f"Bearer {bundle['tokens']['n001']}"}
        assert reader.get("/api/v1/nodes/n001/standing", headers=token).status_code == 200
    assert [node["name"] for node in nodes] == ["container"]
