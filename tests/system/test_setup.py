"""The manual's own commands install and upgrade Preflight, on machines with systemd and Slurm."""

import json
import re
from uuid import UUID

import pytest

from preflight import __version__
from tests.support.certificates import COMMANDS as MAKE_CERTIFICATES
from tests.support.first_release import install_first_release
from tests.support.machines import NODES, PIP_SECONDS, slurm_machines
from tests.support.manual import blocks
from tests.support.messages import mentions
from tests.support.processes import REPO, wait_for

pytestmark = pytest.mark.slow

GUIDE, REFERENCE = REPO / "docs/guides/install-on-slurm.md", REPO / "docs/reference/setup.md"
NEEDS_MNT = """
printf '[host]\\nmounts = ["/mnt"]\\n' >/etc/preflight/profile.toml
sed -i '1i profile = "/etc/preflight/profile.toml"' /etc/preflight/preflight.toml
sed -i '1i interval = 2' /etc/preflight/preflight.toml
systemctl restart preflight-agent
"""
SPOOL = "/var/lib/preflight/spool"


def step(page, words):
    """Return the page's first script with these words, for four nodes and a rack of two."""
    script = next(block for block in blocks("sh", [page]) if words in block)
    return script.replace("n[001-064]", "n[001-004]").replace("n[001-016]", "n[001-002]")


def share_wheel(machines):
    _, wheel = machines.todays_release()
    for name in ("head", *NODES):
        machines.must(name, f"mkdir -p /shared/wheels; ln -s {wheel} /shared/wheels")


def ask(machines, command):
    return json.loads(machines.run("head", f"preflight {command} --json").stdout)


def states(machines):
    return {node["name"]: node["state"] for node in ask(machines, "status")["nodes"]}


def wait_for_reports(machines):
    """Wait until every node has reported since this call."""

    def times():
        return {node["name"]: node["last_report"] for node in ask(machines, "status")["nodes"]}

    before = times()
    wait_for(lambda: not times().items() & before.items(), "new reports", timeout=90)


def test_five_commands_install_it_and_the_later_steps_work(tmp_path, slurm_release):
    with slurm_machines(tmp_path, slurm_release) as machines:
        slurm = machines.slurm
        share_wheel(machines)
        machines.must("head", "printf SchedulerParameters=bf_continue >>/etc/slurm/slurm.conf")
        slurm.must("scontrol", "reconfigure")
        script = step(GUIDE, "setup server") + step(GUIDE, "slurm.conf")
        done = machines.run("head", f"PS4='COMMAND '; set -x\n{script}", timeout=PIP_SECONDS)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stderr.count("COMMAND ") == 5
        for line in machines.must("head", "cat /etc/preflight/slurm-lines.conf").split():
            assert line in done.stdout
        assert "= bf_continue,nohold_on_prolog_fail" in slurm.must("scontrol", "show", "config")

        machines.must("head", step(GUIDE, "preflight doctor"))
        machines.must("n001", "preflight doctor --strict")
        assert states(machines) == dict.fromkeys(NODES, "healthy")
        bundle = json.loads(machines.must("head", "cat /etc/preflight/bundle.json"))
        assert bundle["server"] == "https://head:8420"
        assert machines.run("n001", "curl --max-time 10 http://head:8420/healthz").returncode
        search = (
            "grep -rhoa 'pf_[[:alnum:]_-]\\{43\\}' /etc/preflight /var/lib/preflight /root /tmp"
        )
        assert machines.must("n002", search).split() == [bundle["tokens"]["n002"]]
        for secret in ("ca.key", "bundle.json", "operator.token"):
            assert machines.run(
                "head", f"runuser -u preflight cat /etc/preflight/{secret}"
            ).returncode

        # The prolog finds a fault, and only observes it.
        for name in NODES:
            machines.must(name, NEEDS_MNT)
        for name in ("n001", "n003"):
            machines.must(name, "umount /mnt")
        assert slurm.submit("--nodes=4").hosts_at_completion() == NODES
        assert mentions(machines.must("n001", "journalctl -t preflight"), "job 1", "host.mount")
        machines.must("head", step(GUIDE, "preflight audit"))

        # The server may not drain yet, so it is the prolog that gates a job, on that rack alone.
        machines.must("head", step(GUIDE, "enforce_nodes"))
        wait_for_reports(machines)
        assert slurm.submit("--nodelist=n003").hosts_at_completion() == ["n003"]
        slurm.submit("--nodelist=n001").wait_until_requeued()
        assert slurm.wait_until_drained("n001")["n001"].startswith("pf:host.mount")
        slurm.cancel_jobs()

        # As SlurmUser it may. Setup then keeps that, the edited settings and the tokens.
        machines.must("head", step(GUIDE, "User=slurm"))
        files = "cd /etc/preflight; sha256sum *.toml *.pem *.token"
        before = [machines.must(name, files) for name in ("head", "n002")]
        machines.must("head", "systemctl restart preflight-server")
        machines.must("head", step(GUIDE, "setup server"), timeout=PIP_SECONDS)
        assert [machines.must(name, files) for name in ("head", "n002")] == before
        block, _, release = step(GUIDE, "preflight block").replace("n001", "n002").splitlines()
        machines.must("head", block)
        slurm.wait_until_drained("n001", "n002")
        machines.must("head", release)
        slurm.wait_until_drained("n001")

        # Mistakes are refused or named, and change nothing.
        again = "preflight setup server --name {} --nodes '{}'"
        assert machines.run("head", again.format("haed", "n001")).returncode == 2
        python = "preflight setup node - --bench-python /no/python"
        assert machines.run("n002", python, input=json.dumps(bundle)).returncode == 2
        assert [machines.must(name, files) for name in ("head", "n002")] == before
        assert mentions(machines.must("head", again.format("head", "n[1-4]")), "Slurm", "n[1-4]")
        refused = machines.run("head", "runuser -u nobody -- preflight status")
        assert mentions(refused.stderr, "/etc/preflight/preflight.toml", "PREFLIGHT_SERVER")
        machines.must("head", "echo 'mode = 1' >>/etc/preflight/server.toml")
        assert machines.run("head", "preflight doctor").returncode == 1
        machines.must("head", "sed -i '$s/.*/port = 6817/' /etc/preflight/server.toml")
        assert "6817" in machines.run("head", again.format("head", "n001")).stderr  # slurmctld's
        machines.must("head", "sed -i '$d' /etc/preflight/server.toml")

        # The site's own certificate takes the place of setup's.
        machines.must("head", f"name=head days=90 ca_days=90\n{MAKE_CERTIFICATES}")
        assert mentions(machines.must("head", step(REFERENCE, "cp ca.pem")), "setup node")
        assert machines.run("n002", "preflight doctor").returncode == 1
        assert slurm.submit("--nodelist=n002").hosts_at_completion() == ["n002"]
        machines.must("head", step(GUIDE, "setup server").splitlines()[-1])
        wait_for_reports(machines)

        # Removing it leaves nothing behind, and jobs run.
        machines.must("head", "sed -i /libexec.preflight/d /etc/slurm/slurm.conf")
        slurm.must("scontrol", "reconfigure")
        machines.must("head", step(GUIDE, "userdel"))
        folders = "/opt /etc/systemd /usr/local /etc/preflight /var/lib/preflight*"
        for name in ("head", "n001"):
            assert machines.run(name, f"find {folders} -name 'preflight*'").stdout == ""
        assert list(slurm.drained()) == ["n001"]
        slurm.update_node("n001", "State=RESUME")
        assert slurm.submit("--nodes=4").hosts_at_completion() == NODES


def test_the_changelog_upgrades_the_first_release_with_no_loss_and_no_job_stopped(tmp_path):
    with slurm_machines(tmp_path) as machines:
        slurm, changelog = machines.slurm, REPO / "CHANGELOG.md"
        operator = install_first_release(machines)

        def as_operator(command):
            machines.must("head", f"PREFLIGHT_TOKEN={operator} preflight {command}")

        def get(path, scheme):
            curl = f"curl -sSf -m 30 --cacert /etc/preflight/ca.pem --oauth2-bearer {operator}"
            return json.loads(machines.must("head", f"{curl} '{scheme}://head:8420/api/v1/{path}'"))

        def history(scheme):
            pages = (get(f"nodes/{name}/history?limit=1000", scheme) for name in NODES)
            return {entry["report"]["id"] for page in pages for entry in page["history"]}

        # History, a node drained for a fault, one that an operator blocked, and a running job.
        for name in NODES:
            machines.must(name, NEEDS_MNT)
        machines.must("n001", "umount /mnt")
        as_operator("block n002 --reason 'waiting for a cable'")
        reasons = slurm.wait_until_drained("n001", "n002")
        wait = "srun sh -c 'until [ -e /home/upgraded ]; do sleep 1; done; hostname'"
        running = slurm.submit("--nodelist=n003", script=wait)
        running.wait_for(JobState="RUNNING")
        reports, audit = history("http"), get("audit?limit=1000", "http")["audit"]

        # A spool, from a time when the server was away.
        machines.must("head", "systemctl stop preflight-server")
        machines.must(
            "n004", f"umount /mnt; timeout 60 sh -c 'until ls {SPOOL}/*; do sleep 1; done'"
        )
        machines.must("n004", "sleep 5; mount -t tmpfs tmpfs /mnt; sleep 5")
        spooled = re.findall("[0-9a-f]{32}", machines.must("n004", f"ls {SPOOL}"))
        assert len(spooled) > 1

        # Short jobs start on n004 all through the upgrade.
        share_wheel(machines)
        submit = "while [ ! -e /home/upgraded ]; do srun -w n004 true; echo $?; done >/home/codes"
        machines.must("head", f"systemd-run --unit=jobs sh -c '{submit.replace('$', '$$')}'")
        for words in ("preflight backup", "setup node", "setup node"):  # as if a node had failed
            machines.must("head", step(changelog, words), timeout=PIP_SECONDS)
        machines.must("head", "touch /home/upgraded")

        assert running.hosts_at_completion() == ["n003"]
        assert running.fields["Restarts"] == "0"
        codes = machines.must("head", "cat /home/codes").split()
        assert len(codes) > 3
        assert set(codes) == {"0"}
        assert slurm.drained() == reasons

        shared = ask(machines, "token list --role agent")["tokens"][0]
        assert shared["nodes"] == "n[001-004]"
        machines.must("head", f"preflight token revoke {shared['id']}")
        wait_for_reports(machines)
        for name in ("head", *NODES):
            machines.must(name, "preflight doctor --strict")
        assert __version__ in machines.must("n001", "preflight --version")
        assert list(states(machines).values()) == ["blocked", "blocked", "healthy", "healthy"]
        wait_for(lambda: not machines.must("n004", f"ls {SPOOL}"), "the spool to empty", 120)
        assert history("https") >= reports | {str(UUID(id)) for id in spooled}
        kept = {
            entry["id"]: entry["message"] for entry in get("audit?limit=1000", "https")["audit"]
        }
        assert kept.items() >= {entry["id"]: entry["message"] for entry in audit}.items()

        machines.must("n001", "mount -t tmpfs tmpfs /mnt")
        as_operator("release 'n[001-002]'")
        slurm.wait_until_idle(len(NODES))
        assert slurm.submit("--nodes=4").hosts_at_completion() == NODES
