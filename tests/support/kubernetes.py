"""A real Kubernetes control plane of the tests' own, on loopback. No kubelet or container runs."""

import json
import os
import secrets
import shutil
import ssl
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support.processes import CACHE, Processes, free_port, require, run, wait_for

TAINT = "preflight-unhealthy"
PODS = "/api/v1/namespaces/default/pods"


def program(name):
    """Return the path of etcd, helm or one of Kubernetes' programs."""
    path = f"{CACHE}/preflight-kubernetes/bin:{os.environ['PATH']}"
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}; .ci/run installs it")


def _kill(process):
    if process.poll() is None:
        process.kill()
        process.wait(30)


class ControlPlane(ExitStack):
    """A running etcd and kube-apiserver, with an administrator's client."""

    def __init__(self, folder):
        super().__init__()
        require("openssl")
        self.folder, self._port, self._token = folder, free_port(), secrets.token_hex()
        self.url, self.ca = f"https://127.0.0.1:{self._port}", folder / "certs/apiserver.crt"
        self._processes = self.enter_context(Processes(folder / "logs"))
        (folder / "tokens.csv").write_text(f'{self._token},admin,1,"system:masters"\n')
        assert run("openssl", "genrsa", "-out", folder / "signing.key").returncode == 0
        self._etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peers}",
            "--unsafe-no-fsync",
        )
        self.start_api_server()
        self.admin_kubeconfig = self.kubeconfig(self._token, "admin")

    def start_api_server(self):
        self.api_server = self._start(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--secure-port={self._port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=tests",
            "--service-account-key-file=signing.key",
            "--service-account-signing-key-file=signing.key",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--allow-privileged",
        ).process
        wait_for(self._is_ready, "kube-apiserver to start", timeout=180)

    def kill_api_server(self):
        _kill(self.api_server)

    def start_scheduler(self):
        return self._start_client("kube-scheduler")

    def start_controllers(self, *names):
        """Start only these, such as `job`. The node controller would find every node dead."""
        controllers = ",".join(f"{name}-controller" for name in names)
        return self._start_client("kube-controller-manager", f"--controllers={controllers}")

    def kubeconfig(self, token, name):
        """Write a kubeconfig with this token, and return its path."""
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        content = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(content))
        return path

    def run(self, name, *arguments, **options):
        """Run `kubectl` or `helm` as the administrator."""
        env = {"KUBECONFIG": self.admin_kubeconfig, "HOME": self.folder}
        return run(program(name), *arguments, env=env, **options)

    def call(self, method, path, body=None, **params):
        """Call the API as the administrator. A PATCH is a strategic merge."""
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        response = self.http.request(
            method, path, json=body, params=params, headers=headers if method == "PATCH" else {}
        )
        assert response.is_success, response.text
        return response.json()

    def token(self, namespace, account, **spec):
        """Return a service account's token. `spec` is that of a TokenRequest."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def add_node(self, name, labels=None, taints=(), gpus=8):
        resources = {"cpu": "128", "memory": "2Ti", "pods": "110", "amd.com/gpu": str(gpus)}
        node = {
            "metadata": {
                "name": name,
                "labels": {"kubernetes.io/hostname": name, **(labels or {})},
            },
            "spec": {"taints": list(taints)},
            "status": {
                "allocatable": resources,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        return self.call("POST", "/api/v1/nodes", node)

    def node(self, name):
        return self.call("GET", f"/api/v1/nodes/{name}")

    def add_pod(self, name, gpus=8, **spec):
        """Create a pod that asks for GPUs. With `nodeName`, it is bound already."""
        resources = {"limits": {"amd.com/gpu": str(gpus)}} if gpus else {}
        container = {"name": "main", "image": "job", "resources": resources}
        spec = {"containers": [container], "restartPolicy": "Never"} | spec
        return self.call("POST", PODS, {"metadata": {"name": name}, "spec": spec})

    def end_pod(self, name):
        self.call("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Succeeded"}})

    def clear(self):
        """Delete every node, and the default namespace's pods and events."""
        self.call("DELETE", PODS, gracePeriodSeconds=0)
        self.call("DELETE", "/api/v1/namespaces/default/events")
        self.call("DELETE", "/api/v1/nodes")

    def _start(self, name, *flags):
        started = self._processes.start(name, program(name), *flags, cwd=self.folder)
        self.callback(_kill, started.process)  # a graceful stop takes them many seconds
        return started

    def _start_client(self, name, *flags):
        kubeconfig = f"--kubeconfig={self.admin_kubeconfig}"
        return self._start(name, kubeconfig, "--secure-port=0", "--leader-elect=false", *flags)

    def _is_ready(self):
        assert self.api_server.poll() is None, (self.folder / "logs/kube-apiserver.log").read_text()
        with suppress(OSError, httpx.TransportError):  # its certificate may not be written yet
            if not hasattr(self, "http"):
                verify = ssl.create_default_context(cafile=self.ca)
                headers = {"Authorization": f"Bearer {self._token}"}
                options = {"headers": headers, "verify": verify, "trust_env": False, "timeout": 60}
                self.http = self.enter_context(httpx.Client(base_url=self.url, **options))
            paths = "/readyz", "/api/v1/namespaces/default"
            return all(self.http.get(path).is_success for path in paths)
