"""The Compose file and the image. No container runs: their commands run directly on this host."""

import re
from pathlib import Path

import httpx
import pytest
import yaml

from preflight.model.toml_files import read_toml
from tests.support import postgres as database
from tests.support.messages import mentions
from tests.support.processes import BIN, LISTENING, REPO, free_port, require, run, wait_for
from tests.support.tokens import token_command

PAGE = (REPO / "docs/reference/server.md").read_text()
DOCKERFILE = (REPO / "deploy/Dockerfile").read_text()
PASSWORDS = {"POSTGRES_PASSWORD": database.PASSWORD, "GRAFANA_PASSWORD": "another"}
EVERY_ADDRESS = {"SERVER_ADDRESS": "0.0.0.0", "GRAFANA_ADDRESS": "0.0.0.0"}  # from an old .env


def compose_config(folder, variables, *files):
    require("docker-compose")
    (folder / "env").write_text("".join(f"{key}={value}\n" for key, value in variables.items()))
    named = [word for file in (REPO / "docker-compose.yml", *files) for word in ("--file", file)]
    command = "docker-compose", *named, "--env-file", folder / "env", "--profile", "monitoring"
    return run("env", "-i", "PATH=/usr/local/bin:/usr/bin:/bin", *command, "config")


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """The resolved services, checked with the manual's override file, which only adds one."""
    folder = tmp_path_factory.mktemp("compose")
    (folder / "override.yml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    done = compose_config(folder, PASSWORDS | EVERY_ADDRESS, folder / "override.yml")
    assert done.returncode == 0, done.stderr
    found = yaml.safe_load(done.stdout)["services"]
    assert found.pop("tls-server")
    return found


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


def test_only_the_server_that_is_published_on_loopback_allows_plain_http(services):
    assert services["server"]["environment"]["PREFLIGHT_INSECURE_HTTP"] == "true"
    assert not re.search("^ENV .*INSECURE", DOCKERFILE, re.M)


def test_the_servers_image_is_not_run_as_root_and_the_context_has_every_source():
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2]  # which Compose builds
    assert re.findall(r"^USER (.*)", last_stage, re.M) == ["10001:10001"]
    project = read_toml(REPO / "pyproject.toml")
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = ["pyproject.toml", project["project"]["readme"], *wheel["packages"]]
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

    for volume in ("agent", "prometheus"):
        (tmp_path / volume).mkdir()
    first_run, env = service_command("first-run")
    assert is_healthy("db")
    assert not is_healthy("server")
    done = run(*first_run, env=env)
    assert (done.returncode, done.stdout.count(str(tmp_path))) == (0, 2), done.stderr
    assert "pf_" not in done.stdout + done.stderr

    # A second start replaces only a token that is no longer valid.
    token_file = tmp_path / "prometheus/token"
    token_command("revoke", "-", stdin=token_file.read_text(), env=env)
    (line,) = run(*first_run, env=env).stdout.splitlines()
    assert mentions(line, token_file)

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
        base_url=f"http://{job['static_configs'][0]['targets'][0]}",
        headers={"Authorization": f"Bearer {token_file.read_text().strip()}"},
        trust_env=False,
        timeout=30,
    ) as reader:
        assert reader.get("/metrics").status_code == 200
        nodes = wait_for(lambda: reader.get("/api/v1/nodes").json()["nodes"], "a report", 90)
    assert [node["name"] for node in nodes] == ["container"]
