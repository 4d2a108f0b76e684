"""Installs the first release on `slurm_machines`, with the commands of its own manual."""

import json

from tests.support.machines import NODES
from tests.support.processes import wait_for

INSTALL = """
if [ ! -e /opt/preflight ]; then  # the nodes may share it
    python3 -m venv /opt/preflight
    /opt/preflight/bin/pip install -c constraints.txt {wheel}
fi
ln -s /opt/preflight/bin/preflight /usr/local/bin/
"""
# There is no accounting, so the server may drain only if it runs as SlurmUser.
SERVER = """
install -D -m 644 -t /etc/preflight deploy/config/server.toml
sed -i 's/^mode = .*/mode = "enforce"/' /etc/preflight/server.toml
install -m 644 -t /etc/systemd/system deploy/systemd/preflight-server.service
mkdir /etc/systemd/system/preflight-server.service.d
printf '[Service]\\nUser=slurm\\n' >/etc/systemd/system/preflight-server.service.d/override.conf
systemctl enable --now preflight-server
"""
TOKEN = "runuser -u slurm -- env PREFLIGHT_CONFIG=/etc/preflight/server.toml preflight token create"
AGENT = """
install -D -m 600 -t /etc/preflight deploy/config/preflight.toml
sed -i 's/pf_replace_me/{token}/; $a bench = false' /etc/preflight/preflight.toml
install -m 644 -t /etc/systemd/system deploy/systemd/preflight-agent.service
systemctl enable --now preflight-agent
install -D -m 755 -t /usr/local/libexec/preflight /opt/preflight/bin/preflight-*
"""
SLURM_CONF = """
cat >>/etc/slurm/slurm.conf <<END
Prolog=/usr/local/libexec/preflight/preflight-prolog
Epilog=/usr/local/libexec/preflight/preflight-epilog
PrologFlags=Alloc,DeferBatch
SchedulerParameters=nohold_on_prolog_fail
END
systemctl restart slurmctld
clush -S -w 'n[001-004]' systemctl restart slurmd
"""


def install_first_release(machines):
    """Return the operator's token, once every agent reports and a job has passed the hooks.

    The server enforces, and speaks plain HTTP. The agents share one token, and never benchmark.
    """
    source, wheel = machines.first_release()

    def in_checkout(name, script):
        return machines.must(name, f"cd {source}\n{script}").strip()

    in_checkout("head", INSTALL.format(wheel=wheel) + SERVER)
    log = "journalctl --unit preflight-server"
    wait_for(lambda: "Listening on" in machines.must("head", log), "the server", timeout=120)
    shared = in_checkout("head", f"{TOKEN} --role agent --nodes 'n[001-004]'")
    operator = in_checkout("head", f"{TOKEN} --role operator")
    for name in NODES:
        in_checkout(name, INSTALL.format(wheel=wheel) + AGENT.format(token=shared))
    machines.must("head", SLURM_CONF)

    def reporting():
        status = machines.run("head", f"PREFLIGHT_TOKEN={operator} preflight status --json")
        assert status.stdout, status.stderr
        return [node["name"] for node in json.loads(status.stdout)["nodes"]]

    wait_for(lambda: reporting() == NODES, "every agent to report", timeout=120)
    assert sorted(machines.must("head", "srun --nodes=4 hostname", timeout=120).split()) == NODES
    machines.slurm.wait_until_idle(len(NODES))
    return operator
