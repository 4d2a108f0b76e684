"""TLS between the server and its clients, and the errors when it is misconfigured."""

import re
import socket
import ssl
from contextlib import ExitStack, closing

import pytest
from fastapi import FastAPI

from preflight.model.api import NodePage
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_agent.hooks import admission
from preflight_agent.reporting.client import Client
from preflight_server.http.serving import Tls, listen, load_tls, serving, warn_if_exposed
from tests.support.certificates import make_certificates, start_tls_server, tls_settings
from tests.support.hooks import Hook, assert_admitted
from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, preflight, run, wait_for
from tests.support.tokens import operator_token


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = make_certificates(tmp_path_factory.mktemp("site"))
    make_certificates(folder / "other")
    make_certificates(folder / "expired", days=-1)
    lock = "-in", "server.key", "-aes256", "-passout", "pass:open", "-out", "locked.key"
    run("openssl", "pkey", *lock, cwd=folder)
    run("openssl", "genpkey", "-algorithm", "ed25519", "-out", "unlike.key", cwd=folder)
    pem = (folder / "server.pem").read_text()
    (folder / "damaged.pem").write_text(pem[:100] + pem[200:])
    return folder


@pytest.fixture(scope="module")
def ports(site):
    """Yield the ports of three servers with no routes. Ours would refuse an expired certificate."""
    expired = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    expired.load_cert_chain(*tls_settings(site / "expired").values())
    kinds = {"tls": load_tls(Settings(**tls_settings(site))), "expired": Tls(expired, 0)}
    with ExitStack() as stack:
        addresses = {
            kind: stack.enter_context(serving(FastAPI(), listen("127.0.0.1", 0), tls))
            for kind, tls in (kinds | {"plain": None}).items()
        }
        yield {kind: int(address.rpartition(":")[2]) for kind, address in addresses.items()}


@pytest.mark.slow
def test_agent_command_hook_and_doctor_all_trust_the_sites_authority(
    site, processes, node, tmp_path
):
    token = operator_token()
    server = start_tls_server(processes, site)
    assert server.startswith("https://localhost")
    env = {"PREFLIGHT_SERVER": server, "PREFLIGHT_TOKEN": token, "PREFLIGHT_CA": site / "ca.pem"}

    processes.start("agent", PREFLIGHT, "agent", "--root", node.root, "--no-bench", env=env)
    with closing(Client.of(Settings(server=server, token=token, ca=site / "ca.pem"))) as client:
        wait_for(lambda: client.ask(NodePage, "GET", "nodes").nodes, "a report over TLS", 60)
    assert "1 healthy" in preflight("status", env=env).stdout

    hook = Hook(tmp_path / "hook")
    hook.config.write_text(f'server = "{server}"\ntoken = "{token}"\nca = "{site}/ca.pem"\n')
    # The hook gives up after 2 s, which a busy machine may need for one handshake.
    wait_for(lambda: hook.run(hook.slurmctld, SLURM_NODELIST="n001").stderr == "", "an answer")
    distrusting = hook.run(hook.slurmctld, SLURM_NODELIST="n001", PREFLIGHT_CA="/no/ca.pem")
    assert_admitted(distrusting, "unchecked")

    doctor = preflight("doctor", env=env | {"PREFLIGHT_CA": site / "other/ca.pem"}).stdout
    assert mentions(doctor, "certificate", "`ca`")


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("server.pem", None, "tls_key.* set"),
        ("absent.pem", "server.key", "tls_cert: .*absent.pem.*No such file"),
        ("server.key", "server.pem", "tls_cert: .*server.key.*PEM"),
        ("server.pem", "ca.pem", "tls_key: .*ca.pem.*PEM"),
        ("server.pem", "other/server.key", "tls_key: .*other/server.key.*server.pem"),
        ("server.pem", "unlike.key", "tls_key: .*unlike.key.*server.pem"),
        ("server.pem", "locked.key", "locked.key.*openssl pkey"),
        ("damaged.pem", "server.key", "damaged.pem.*server.key"),
        ("ca.pem", "ca.key", "tls_cert: .*client.*ca.pem"),
        ("expired/server.pem", "expired/server.key", r"tls_cert: .*expired\b.* \d{4}-"),
    ],
)
def test_a_server_names_what_is_wrong_with_its_files(site, certificate, key, cause):
    with pytest.raises(PreflightError, match=cause):
        load_tls(Settings(tls_cert=site / certificate, tls_key=key and site / key))


@pytest.mark.parametrize(
    ("serves", "dials", "ca", "cause"),
    [
        ("tls", "https://localhost", "ca.pem", "answered 404"),
        ("tls", "https://localhost", None, "trusted.*`ca`"),
        ("tls", "https://localhost", "other/ca.pem", "trusted.*`ca`"),
        ("tls", "https://127.0.0.1", "ca.pem", r"certificate.* 127\.0\.0\.1"),
        ("tls", "https://localhost", "absent.pem", "ca: .*absent.pem.*No such file"),
        ("tls", "https://localhost", "server.key", "ca: .*server.key.*PEM"),
        ("tls", "http://localhost", None, "TLS.*https://"),
        ("tls", "http://127.0.0.2", "ca.pem", "`ca`.*http://.*https://"),
        ("expired", "https://localhost", "expired/ca.pem", "has expired; renew"),
        ("plain", "https://localhost", "ca.pem", "tls_cert.*tls_key"),
    ],
)
def test_clients_name_what_is_wrong(site, ports, monkeypatch, serves, dials, ca, cause):
    given = {"server": f"{dials}:{ports[serves]}", "token": "pf_any"}
    given |= {"ca": str(site / ca)} if ca else {}
    with pytest.raises(PreflightError, match=cause), closing(Client.of(Settings(**given))) as it:
        it.ask(NodePage, "GET", "nodes")

    monkeypatch.setenv("SLURM_NODELIST", "n001")
    monkeypatch.setattr(admission, "SECONDS", 30)
    messages = []
    assert not admission.find_refusal("job 1", given, "", messages.append)
    assert re.search(cause, messages[0])


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion:DeprecationWarning")
def test_the_minimum_version_is_tls_1_2(site, ports):
    def negotiated(highest):
        context = ssl.create_default_context(cafile=site / "ca.pem")
        context.set_ciphers("DEFAULT:@SECLEVEL=0")
        context.minimum_version, context.maximum_version = ssl.TLSVersion.TLSv1, highest
        with (
            socket.create_connection(("127.0.0.1", ports["tls"]), 30) as plain,
            context.wrap_socket(plain, server_hostname="localhost") as secure,
        ):
            return secure.version()

    assert negotiated(ssl.TLSVersion.TLSv1_2) == "TLSv1.2"
    with pytest.raises((ssl.SSLError, ConnectionError)):
        negotiated(ssl.TLSVersion.TLSv1_1)


def test_only_plain_http_beyond_loopback_logs_a_warning(caplog):
    for host in ("http://127.0.0.1", "http://[::1]", "https://0.0.0.0", "http://0.0.0.0"):
        warn_if_exposed(f"{host}:8420")
    assert [line.split()[:4] for line in caplog.messages] == [
        ["NO", "TLS", "on", "http://0.0.0.0:8420:"]
    ]
