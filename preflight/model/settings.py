"""The settings of the agent, the server and the command, with their defaults and limits."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    SecretStr,
    model_validator,
)

from preflight.model import hostlist
from preflight.model.base_record import NodeName
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.errors import PreflightError
from preflight.model.toml_files import Table, suggest

DEFAULT_CONFIG = Path("/etc/preflight/preflight.toml")
DEFAULT_PORT = 8420
MIN_LOSS_PCT = 6.0  # in a very even fleet, smaller differences are significant but harmless

_PathOrText = TypeVar("_PathOrText", str, Path)


def _refuse_tilde(path: _PathOrText) -> _PathOrText:
    """Refuse a path that starts with `~`, which would be taken for a folder of that name."""
    if str(path).startswith("~"):
        raise ValueError("write an absolute path, since services and Slurm's hooks do not expand ~")
    return path


_Path = Annotated[Path, AfterValidator(_refuse_tilde)]
Mode = Literal["observe", "enforce"]
SchedulerName = Literal["slurm", "kubernetes"]
Seconds = Annotated[float, Field(gt=0, le=366 * 86400)]
SecondsOrZero = Annotated[float, Field(ge=0, le=366 * 86400)]
Percent = Annotated[float, Field(ge=0, le=100)]
ScriptName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
# One string is split into words as a shell would, but no shell ever runs it.
Command = Annotated[
    list[str],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
    Field(min_length=1),
    AfterValidator(lambda words: [_refuse_tilde(words[0]), *words[1:]]),
]


def _validate_server(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ValueError(f"write it like http://head:{DEFAULT_PORT}")
    if set(text) & set("@?#"):  # the address is shown in logs and messages
        raise ValueError("the URL must have no user, password or query; set the token with `token`")
    return text


def _validate_webhook(url: SecretStr | None) -> SecretStr | None:
    if url and not url.get_secret_value().startswith(("http://", "https://")):
        raise ValueError("write it like https://chat.example.org/hooks/abc")
    return url


def _refuse_token(path: Path) -> Path:
    """Refuse a token in place of its file's path, which messages show."""
    if re.match(r"(pf_|eyJ)[^/]{40}", str(path)):
        raise ValueError("give the path of a file; the token itself belongs in `token`")
    return path


def _split_words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _validate_repair(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError('list the actions, as in ["reboot"], or leave it out for none')
    return _split_words(value)


def _validate_benchmarks(value: Any) -> Any:
    names = _split_words(value)
    for name in names if isinstance(names, list) else ():
        if name not in BENCHMARKS:
            raise ValueError(f"there is no benchmark '{name}'; {suggest(str(name), BENCHMARKS)}")
    return names


def _expand_host_lists(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError('write a host list, like "n[001-016]"')
    try:
        return [name for item in items if item for name in hostlist.expand(item)]
    except PreflightError as error:
        raise ValueError(str(error)) from error


# Written as one host list, or as a list of them.
NodeSet = Annotated[
    frozenset[str], BeforeValidator(_expand_host_lists), PlainSerializer(hostlist.fold)
]
Patterns = Annotated[list[str], BeforeValidator(_split_words)]
_LABEL_KEY = r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9._-]{1,63}"
LabelKeys = Annotated[
    list[Annotated[str, Field(pattern=rf"^{_LABEL_KEY}$")]], BeforeValidator(_split_words)
]
Labels = Annotated[
    list[Annotated[str, Field(pattern=rf"^{_LABEL_KEY}=[A-Za-z0-9._-]{{0,63}}$")]],
    BeforeValidator(_split_words),
]
RepairActions = Annotated[
    list[Literal["reboot", "reset", "power-cycle", "inspect", "replace"]],
    BeforeValidator(_validate_repair),
]
BenchmarkNames = Annotated[list[str], BeforeValidator(_validate_benchmarks)]


def _default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/preflight")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "preflight"


class Script(Table):
    """One of the site's own checks. A string or a list is taken as the command alone."""

    command: Command
    timeout: float = Field(30, gt=0, le=600)
    severity: Literal["fail", "warn"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_command(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str | list) else value


class Settings(Table):
    """Every setting. docs/reference/configuration.md describes each one."""

    # For every program
    state_dir: _Path = Field(default_factory=_default_state_dir)
    server: Annotated[str, AfterValidator(_validate_server)] = f"http://127.0.0.1:{DEFAULT_PORT}"
    token: SecretStr | None = None
    token_file: Annotated[_Path, AfterValidator(_refuse_token)] | None = None
    ca: _Path | None = None

    # The agent
    node: NodeName | None = None
    profile: _Path | None = None
    interval: Seconds = 60
    scontrol: Annotated[str, AfterValidator(_refuse_tilde)] = "scontrol"
    local: bool = False
    spool_mib: float = Field(16, ge=0, le=256)
    settle: float = Field(10, ge=0, le=15)
    scripts: dict[ScriptName, Script] = Field(default_factory=dict, max_length=32)

    # Benchmarks
    bench: bool = True
    bench_python: Command = Field(default_factory=lambda: [sys.executable])
    bench_only: BenchmarkNames = Field(default_factory=list)
    bench_engine: Literal["torch", "rccl-tests"] | None = None
    bench_tools: _Path | None = None
    bench_timeout: Seconds = 900
    bench_interval: Seconds = 6 * 3600
    retest_after: Seconds | None = None

    # The server
    host: str = Field("127.0.0.1", min_length=1)  # an empty one would mean every interface
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    tls_cert: _Path | None = None
    tls_key: _Path | None = None
    insecure_http: bool = False
    db: SecretStr | None = None
    mode: Mode = "observe"
    silent_after: Seconds = 300
    overdue_after: Seconds = 7 * 86400
    min_loss_pct: float = Field(MIN_LOSS_PCT, gt=0, lt=100)
    profiles: _Path | None = None
    topology: _Path | None = None
    max_benchmarks: int = Field(16, ge=0)
    rate_limit: float = Field(100, ge=0, le=1e6)
    keep_routine_days: float = Field(7, ge=1, le=36600)
    keep_days: float = Field(365, ge=1, le=36600)

    # Draining
    enforce_nodes: NodeSet = frozenset()
    observe: Patterns = Field(default_factory=list)
    enforce: Patterns = Field(default_factory=list)
    boot_grace: SecondsOrZero = 600
    debounce: SecondsOrZero = 10
    slurm: bool = False
    drain_window: Seconds = 600
    drain_window_pct: Percent = 2
    drain_total_pct: Percent = 10
    drain_at_least: int = Field(2, ge=0)
    auto_undrain: bool = False
    return_passes: int = Field(3, ge=1, le=1000)
    probation: SecondsOrZero = 86400
    max_relapses: int = Field(2, ge=1)
    webhook: Annotated[SecretStr | None, AfterValidator(_validate_webhook)] = None

    # Kubernetes
    kubernetes: bool = False
    node_selector: Labels = Field(default_factory=list)
    topology_labels: LabelKeys = Field(default_factory=list, max_length=8)

    # Repair
    repair: RepairActions = Field(default_factory=list)
    repair_command: Command | None = None
    repair_command_timeout: float = Field(120, gt=0, le=600)
    reboot_timeout: Seconds = 1800
    max_repairs: int = Field(2, ge=1)

    def mode_of(self, node: str) -> Mode:
        """Return one node's mode: `enforce` if `enforce_nodes` lists it, or else `mode`."""
        return "enforce" if node in self.enforce_nodes else self.mode

    def describe_mode(self) -> str:
        """Return the mode in words for a log, with any nodes that are enforced all the same."""
        has_exceptions = self.mode == "observe" and self.enforce_nodes
        exceptions = f", enforcing on {hostlist.fold(self.enforce_nodes)}" if has_exceptions else ""
        return f"in {self.mode} mode{exceptions}"

    @property
    def token_source(self) -> SecretStr | Path | None:
        """The token for the server, or else the file that holds it."""
        return self.token_file if self.token_file and not self.token else self.token

    @property
    def scheduler(self) -> SchedulerName | None:
        """The scheduler in which the server drains nodes itself, if any."""
        return "kubernetes" if self.kubernetes else "slurm" if self.slurm else None

    @property
    def command_actions(self) -> set[str]:
        """The repairs that `repair_command` carries out. Slurm reboots nodes itself."""
        return {action for action in self.repair if self.kubernetes or action != "reboot"}

    @property
    def retest_spacing(self) -> float:
        """The wait before a first retest, in seconds."""
        return self.retest_after or 5 * self.interval

    @property
    def database_url(self) -> str:
        """The `db` setting, or else an SQLite file in `state_dir`."""
        default = f"sqlite:///{self.state_dir / 'server.db'}"
        return self.db.get_secret_value() if self.db else default
