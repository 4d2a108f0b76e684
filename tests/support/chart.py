"""Installs the Helm chart on the tests' control plane."""

import json

from tests.support.processes import REPO

CHART = REPO / "deploy/helm/preflight"


def install_chart(control_plane, namespace="preflight", **values):
    """Install the release `preflight`, or upgrade it to these values. No pod runs."""
    arguments = "--install", "preflight", CHART, f"--namespace={namespace}", "--create-namespace"
    done = control_plane.run("helm", "upgrade", *arguments, "--values=-", input=json.dumps(values))
    assert done.returncode == 0, done.stderr
    return done
