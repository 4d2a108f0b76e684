"""Installs the Helm chart on the tests' control plane, and runs its containers' commands here."""

import base64
import json
import ssl

import httpx

from tests.support.processes import LISTENING, PREFLIGHT, REPO, free_port
from tests.support.tokens import token_command

CHART = REPO / "deploy/helm/preflight"
CORE, APPS = (f"/{api}/v1/namespaces/preflight" for api in ("api", "apis/apps"))
SERVER, AGENT = f"{APPS}/deployments/preflight-server", f"{APPS}/daemonsets/preflight-agent"
SERVICE = "preflight-server.preflight.svc"


def install_chart(control_plane, namespace="preflight", **values):
    """Install the release `preflight`, or upgrade it to these values. No pod runs."""
    arguments = "--install", "preflight", CHART, f"--namespace={namespace}", "--create-namespace"
    done = control_plane.run("helm", "upgrade", *arguments, "--values=-", input=json.dumps(values))
    assert done.returncode == 0, done.stderr
    return done


def pod_of(cluster, workload):
    return cluster.call("GET", workload)["spec"]["template"]


class Container:
    """A pod's container as a command of this host, with its volumes as folders under `root`."""

    def __init__(self, cluster, pod, root, port):
        (container,) = pod["spec"]["containers"]
        self.cluster, self.pod = cluster, pod
        self.command = [PREFLIGHT, *container["command"][1:]]
        mounts = {m["mountPath"]: m["name"] for m in container["volumeMounts"]}
        self._on_host = {f'"{path}': f'"{root}/{name}' for path, name in mounts.items()}
        self._on_host |= {SERVICE: "127.0.0.1", "8420": str(port)}
        for volume in pod["spec"]["volumes"]:
            (folder := root / volume["name"]).mkdir(parents=True, exist_ok=True)
            for name, text in self._files(volume).items():
                (folder / name).touch(0o644)
                (folder / name).write_text(self._map(text) if name.endswith(".toml") else text)
        env = {variable["name"]: self._value(variable) for variable in container["env"]}
        self.env = json.loads(self._map(json.dumps(env)))
        self.env["PREFLIGHT_STATE_DIR"] = ""  # which the tests' own fixture sets

    def _map(self, text):
        for old in sorted(self._on_host, key=len, reverse=True):
            text = text.replace(old, self._on_host[old].replace('"', "\0"))
        return text.replace("\0", '"')

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        if key := variable["valueFrom"].get("secretKeyRef"):
            return self._secret(key["name"])[key["key"]]
        section, field = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
        return self.pod[section][field]

    def _secret(self, name):
        data = self.cluster.call("GET", f"{CORE}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _files(self, volume):
        if source := volume.get("configMap"):
            return self.cluster.call("GET", f"{CORE}/configmaps/{source['name']}")["data"]
        if source := volume.get("secret"):
            return self._secret(source["secretName"])
        if "projected" not in volume:
            return {}
        (token,) = (source["serviceAccountToken"] for source in volume["projected"]["sources"])
        bound = {"kind": "Pod", "apiVersion": "v1", "name": self.pod["metadata"]["name"]}
        spec = {"audiences": [token["audience"]], "boundObjectRef": bound}
        account = self.pod["spec"]["serviceAccountName"]
        return {token["path"]: self.cluster.token("preflight", account, **spec)}


def start_server(cluster, processes, folder, port=None):
    """Start the server as its pod would, and return it with an operator's client."""
    server = Container(cluster, pod_of(cluster, SERVER), folder / "server", port or free_port())
    token = cluster.token("preflight", server.pod["spec"]["serviceAccountName"])
    env = server.env | {"KUBECONFIG": cluster.kubeconfig(token, "server")}
    started = processes.start("server", *server.command, env=env)
    address = started.wait_for_output(LISTENING)[1]
    ca = cluster.call("GET", "/api/v1/namespaces/default/configmaps/preflight-client")["data"]
    verify = ssl.create_default_context(cadata=ca["ca.crt"])
    verify.verify_flags |= ssl.VERIFY_X509_STRICT  # as from Python 3.13
    operator = token_command("create", "--role", "operator", env=server.env).strip()
    options = {"headers": {"Authorization": f"Bearer {operator}"}, "trust_env": False}
    return started, processes.enter_context(
        httpx.Client(base_url=address, verify=verify, **options)
    )
