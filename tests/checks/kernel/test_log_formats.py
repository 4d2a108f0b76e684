"""Tests reading saved kernel logs in every supported format."""

import json
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.checks.kernel.probe import LOG_CLOCK, log_excerpt, with_kernel_log
from preflight.checks.kernel.rules import Severity
from preflight.machine import open_machine
from preflight.machine.files import MAX_LOG_BYTES
from preflight.machine.missing_readings import GapError
from preflight.model.errors import PreflightError
from preflight.simulate.node import make_node
from tests.support.checking import make_inspector, only_finding, problems
from tests.support.kernel_logs import RULES, problems_in_log
from tests.support.processes import preflight

FAULT = "EDAC MC0: 1 UE on DIMM_A1 (page:0x1)"
RESET = "amdgpu 0000:05:00.0: amdgpu: GPU reset begin!"
FAILED = {("kernel.host", "node"): "fail"}


def journal_fields(hour, text, transport="kernel", facility="0"):
    return {
        "__CURSOR": "s=1",
        "__REALTIME_TIMESTAMP": str((1_767_000_000 + hour * 3600) * 10**6),
        "_TRANSPORT": transport,
        "SYSLOG_FACILITY": facility,
        "MESSAGE": text,
    }


def journal_export(fields):
    return "".join(f"{name}={value}\n" for name, value in fields.items())


FORMATS = {
    "kmsg": lambda h, text: f"3,{h},{h * 3600}000000,-,caller=T1;{text}\n SUBSYSTEM=pci",
    "dmesg": lambda h, text: f"[{h * 3600:7}.000001] {text}",
    "dmesg with callers": lambda h, text: f"[{h * 3600}.000001][  T123] {text}",
    "newer callers": lambda h, text: f"[{h * 3600}.000001] [  T123] {text}",
    "dmesg raw": lambda h, text: f"<3>[{h * 3600}.000001] {text}",
    "dmesg deltas": lambda h, text: f"[{h * 3600}.000001 <    0.000012>] {text}",
    "dmesg ctime": lambda h, text: f"[Mon Jan  5 {h}:00:00 2026] {text}",
    "dmesg iso": lambda h, text: f"2026-01-05T{h}:00:00,000001+01:00 {text}",
    "dmesg decode": lambda h, text: f"kern  :err   : [{h * 3600}.000001] {text}",
    "dmesg colour": lambda h, text: f"\x1b[32m[{h * 3600}.000001] \x1b[0m\x1b[31m{text}\x1b[0m",
    "journal": lambda h, text: f"Jan 05 {h}:00:00 n001 kernel: {text}",
    "journal iso": lambda h, text: f"2026-01-05T{h}:00:00+0100 n001 kernel: {text}",
    "journal full": lambda h, text: f"Mon 2026-01-05 {h}:00:00 CET n001 kernel: {text}",
    "journal monotonic": lambda h, text: f"[{h * 3600}.000001] n001 kernel: {text}",
    "journal, no host": lambda h, text: f"Jan 05 {h}:00:00 kernel: {text}",
    "journal json": lambda h, text: json.dumps(journal_fields(h, text)),
    "journal export": lambda h, text: journal_export(journal_fields(h, text)),
    "syslog": lambda h, text: f"Jan  5 {h}:00:00 n001.example kernel: [  12.000001] {text}",
    "rsyslog": lambda h, text: f"2026-01-05T{h}:00:00.000001+01:00 n001 kernel: [12.000001] {text}",
    "journal unix": lambda h, text: f"{1_767_000_000 + h * 3600}.000001 n001 kernel: {text}",
    "journal pretty": lambda h, text: json.dumps(journal_fields(h, text), indent=2),
    "dmesg json": lambda h, text: json.dumps({"pri": 3, "time": h * 3600.0, "msg": text}) + ",",
    "RFC 3164": lambda h, text: f"<3>Jan  5 {h}:00:00 n001 kernel: {text}",
    "RFC 5424": lambda h, text: f"<3>1 2026-01-05T{h}:00:00Z n001 kernel - - - {text}",
    "German dmesg": lambda h, text: f"[Mo Mär  2 {h}:00:00 2026] {text}",
    "French journal": lambda h, text: f"déc. 29 {h}:00:00 n001 kernel: {text}",
    "Russian journal": lambda h, text: f"дек 29 {h}:00:00 n001 kernel: {text}",
    "Japanese dmesg": lambda h, text: f"[火  3月  3 {h}:00:00 2026] {text}",
    "console server": lambda h, text: f"[2026/01/05 {h}:00:00] [{h * 3600}.000001] {text}",
    "relayed console": lambda h, text: f"Jan  5 {h}:00:00 mgmt conman[7]: [{h}.000001] {text}",
}
# Prefixes that other tools add to every line. The structured formats never get one.
PREFIXES = ["", "n001: ", "n001.example: ", " 0: ", "kern.log.1:", "> ", "    ", "17:", "n001 | "]
PREFIXES += ["[1,0]<stdout>:", "[n001] ", "n001\t"]
STRUCTURED = {"journal json", "journal export", "journal pretty", "dmesg json"}


@pytest.fixture(scope="module")
def small_node(tmp_path_factory):
    return make_node(tmp_path_factory.mktemp("formats") / "n001", gpus=1, nics=1)


@pytest.fixture
def check_log(small_node, tmp_path):
    def report_on(log):
        if isinstance(log, str | bytes):
            (tmp_path / "log").write_bytes(log.encode() if isinstance(log, str) else log)
            log = tmp_path / "log"
        machine = with_kernel_log(open_machine(small_node.root), log)
        return make_inspector(small_node).inspect(["kernel"], machine)

    return report_on


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_and_dated(check_log, name):
    """The reset is ten hours older than the end of the log, and no longer matters."""
    lines = (10, RESET), (11, FAULT), (20, "eth0: renamed")
    log = "".join(f"{FORMATS[name](hour, text)}\n" for hour, text in lines)
    report = check_log(log)
    assert problems(report) == FAILED
    assert "reset" in only_finding(report, "kernel.gpu").message
    assert log_excerpt(log_excerpt(log)) == log_excerpt(log)


@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
@pytest.mark.slow
def test_every_rules_example_reads_the_same_under_any_prefix_and_in_any_order(random):
    """The examples are hours apart, so their order decides what has recovered or aged."""
    examples = [rule.example for rule in RULES if rule.severity is not Severity.BOOT]
    random.shuffle(examples)
    while examples:
        lines = list(enumerate([examples.pop() for _ in examples[:12]], 10))
        expected = problems_in_log(
            "".join(f"3,{h},{h * 3600}000000,-;{text}\n" for h, text in lines)
        )
        name = random.choice(list(FORMATS))
        prefix = "" if name in STRUCTURED else random.choice(PREFIXES)
        order = random.choice([lines, lines[::-1], random.sample(lines, len(lines))])
        saved = "".join(f"{prefix}{FORMATS[name](h, text)}\n" for h, text in order)
        assert problems_in_log(saved) == expected, saved


@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_rules_example_is_found_without_a_time(prefix):
    for rule in RULES:
        if rule.severity in (Severity.FATAL, Severity.LASTING, Severity.WARN):
            assert problems_in_log(prefix + rule.example) == problems_in_log(
                f"3,0,0,-;{rule.example}"
            )


DOWN, UP = (f"ionic 0000:09:00.0 enp9s0: Link {state}" for state in ("down", "up - 400 Gbps"))
BOOT, FATAL, EARLIER = "Linux version 6.8.0", {("host", "node"): "fail"}, {("host", "node"): "warn"}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"Jan  1 00:10:00 n1 kernel: {FAULT}", f"Dec 31 23:00:00 n1 kernel: {BOOT}"], FATAL),
        ([f"Dec 31 23:00:00 n1 kernel: {FAULT}", f"Jan  1 00:10:00 n1 kernel: {BOOT}"], EARLIER),
        ([f"[900.000000] {FAULT}", f"[0.000000] {BOOT}"], FATAL),
        (
            [
                "[1.000000] a",
                f"[900.000000] {FAULT}",
                f"[0.000000] {BOOT}",
                "[1.000000] a",
                "[2.000000] b",
            ],
            EARLIER,
        ),
        (
            [f"Mai 31 10:00:00 n1 kernel: {FAULT}", f"Jun 01 10:00:00 localhost kernel: {BOOT}"],
            EARLIER,
        ),
        (
            [
                f"Jan 5 10:00:0{s} n1 kernel: {t}"
                for s, t in [(2, "a"), (1, UP), (1, DOWN), (0, "b")]
            ],
            {},
        ),
        (
            [f"a: [90000.000000] {BOOT}", f"b: [100.000000] {RESET}"],
            {("gpu", "b/0000:05:00.0"): "warn"},
        ),
        (
            [
                "-----",
                "n1",
                "-----",
                f"[9.000000] {FAULT}",
                "-----",
                "n2",
                "-----",
                f"[0.000000] {BOOT}",
            ],
            {("host", "n1"): "fail"},
        ),
        ([f"[9.000000] {FAULT}", "\0" * 9000 + "[10.000000] a"], FATAL),
        ([f'{{"log": "[9.000000] {FAULT}", "stream": "stdout"}}'], FATAL),
        ([f"[8.000000] one line's end was lost<br>[9.000000] {FAULT}\\n[9.100000] a"], FATAL),
        ([f"n1.log:[9.000000] {FAULT}", f"n2.log:[0.000000] {BOOT}"], {("host", "n1.log"): "fail"}),
        (
            [f"[1,0]<stdout>:[9.000000] {FAULT}", f"[1,1]<stdout>:[0.000000] {BOOT}"],
            {("host", "0"): "fail"},
        ),
        (["==> a <==", f"[9.000000] {FAULT}", "==> b <==", BOOT], {("host", "a"): "fail"}),
        (
            [
                f"2026-10-25T02:50:00+02:00 n1.example kernel: {BOOT}",
                f"2026-10-25T02:10:00+01:00 n1 kernel: {FAULT}",
            ],
            FATAL,
        ),
        (["Mon 2026-01-05 10:00:00.000001 CET [s=1]", f"    MESSAGE={FAULT}"], FATAL),
    ],
)
def test_lines_are_assigned_to_the_right_order_boot_and_host(lines, expected):
    assert problems_in_log("\n".join(lines)) == expected


@pytest.mark.parametrize(
    "months",
    [
        "Jan Feb Mär Apr Mai Jun Jul Aug Sep Okt Nov Dez",
        "janv. févr. mars avril mai juin juil. août sept. oct. nov. déc.",
        "ene feb mar abr may jun jul ago sep oct nov dic",
        "gen feb mar apr mag giu lug ago set ott nov dic",
        "jan fev mar abr mai jun jul ago set out nov dez",
        "jan feb mrt apr mei jun jul aug sep okt nov dec",
        "янв фев мар апр мая июн июл авг сен окт ноя дек",
    ],
)
def test_a_reversed_log_in_another_language_is_ordered_across_months(months):
    for earlier, later in pairwise(months.split()):
        log = f"{later} 01 00:10:00 n1 kernel: {FAULT}\n{earlier} 28 23:00:00 n1 kernel: {BOOT}"
        assert problems_in_log(log) == FATAL, later


@pytest.mark.parametrize(
    "line", [FAULT, f"[Mo Mär  2 10:00:00 2026] {FAULT}", f"[  +0.000012] {FAULT}"]
)
def test_a_line_without_a_usable_time_still_counts(check_log, line):
    assert problems(check_log(line)) == FAILED


def test_noise_on_a_serial_line_hides_nothing(check_log):
    assert problems(check_log(b"\x81\xff\x90\n" + f"[1.000000] {FAULT}".encode())) == FAILED


@pytest.mark.parametrize("name", ["kmsg", "dmesg"])
def test_a_log_with_other_line_ends_and_spaces_is_read(check_log, name):
    log = "\r".join(FORMATS[name](10, text) for text in ("eth0: renamed", FAULT))
    assert problems(check_log(log.replace("\n", "\r").replace(" ", "\xa0"))) == FAILED


def test_a_log_copied_from_a_web_page_is_read(check_log):
    assert problems(check_log(f"[    1.000000] {FAULT}".replace(" ", "\xa0"))) == FAILED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_log_saved_on_windows_is_read(check_log, encoding):
    assert problems(check_log(f"[1.000000] {FAULT}\r\n[2.000000] x\r\n".encode(encoding))) == FAILED


@pytest.mark.parametrize(
    "line",
    [
        f"<12>[1.000000] {FAULT}",
        f"user  :warn  : [1.000000] {FAULT}",
        f"Jan 05 10:00:00 n001 alice[77]: {FAULT}",
        f"Jan 05 10:00:00 n001 alice[77]: kernel: {FAULT}",
        f"[1.000000] a[77]: segfault in b\n           {FAULT}",
        json.dumps(journal_fields(1, FAULT, transport="syslog")),
        json.dumps(journal_fields(1, FAULT, facility="1")),
    ],
)
def test_lines_from_user_space_are_ignored(check_log, line):
    from_the_kernel = FORMATS["journal json" if line[0] == "{" else "dmesg"](1, "eth0: renamed")
    assert problems(check_log(f"{from_the_kernel}\n{line}")) == {}


@pytest.mark.parametrize(
    "log",
    [
        "",
        "-- No entries --\n",
        "a,b\n1,2\n",
        b"\x1f\x8b\x08\xff\xfe",
        "[2026-01-05T10:00:00.123] slurmd version 24.11 started\n",
        "Jan 05 10:00:00 n001 systemd[1]: Started a session.\n",
        "[0.123] loading the model\n",
        "Jan  5 10:00:00 n001 kernel: its line ends were lost " * 300 + FAULT,
    ],
    ids=lambda log: repr(log[:20]),
)
def test_a_file_that_is_not_a_kernel_log_is_unknown(check_log, log):
    assert {finding.status.value for finding in check_log(log).findings} == {"unknown"}


def test_a_fault_from_before_the_last_reboot_only_warns(check_log):
    lines = (10, FAULT), (10, RESET), (11, "Linux version 6.8.0"), (23, "eth0: renamed")
    report = check_log("\n".join(FORMATS["syslog"](hour, text) for hour, text in lines))
    assert problems(report) == {("kernel.host", "node"): "warn"}
    assert "reboot" in only_finding(report, "kernel.host").message


@pytest.mark.slow
def test_a_saved_log_is_not_aged_by_this_machines_clock(node, tmp_path):
    node.answer(LOG_CLOCK, 10**7)
    (tmp_path / "log").write_text(f"6,0,1000000,-;{RESET}\n")
    done = preflight("check", "--root", node.root, "--kernel-log", tmp_path / "log", "--json")
    (found,) = (f for f in json.loads(done.stdout)["findings"] if f["check"] == "kernel.gpu")
    assert found["status"] == "warn"


def test_a_missing_or_oversized_file_is_an_error(check_log, tmp_path):
    with pytest.raises(PreflightError, match="/missing"):
        check_log(tmp_path / "missing")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(PreflightError, match="64 MiB"):
        check_log(tmp_path / "huge")


PIECES = [FAULT, RESET, "\n", "\r", " ", "[", "]", "9" * 30, "\0", "é", "<6>", "6,1,2,-;", "{", '"']
PIECES += [format_line(12, "") for format_line in FORMATS.values()]
PIECES += ['{"MESSAGE":', '"msg":', '"pri":', "[300]", "}", "null,", "-----\nn1\n-----", "99:99:99"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
@pytest.mark.slow
def test_the_excerpt_of_any_text_is_idempotent_and_gives_the_same_findings(log):
    with suppress(GapError):
        assert log_excerpt(log_excerpt(log)) == log_excerpt(log)
        assert problems_in_log(log_excerpt(log)) == problems_in_log(log)


AER = {
    ("kernel.pcie", "0000:43:00.0"): ("pass", "corrected PCIe error"),
    ("kernel.pcie", "0000:40:00.0"): ("pass", "corrected PCIe error"),
    ("kernel.pcie", "0000:81:00.0"): ("warn", "non-fatal PCIe error"),
    ("kernel.pcie", "0000:80:02.0"): ("fail", "fatal PCIe error"),
}
CAPTURES = {
    "kernel-logs/boot-bare-metal-aer-enabled.log": {},
    "kernel-logs/boot-epyc-aws.log": {},
    "kernel-logs/kmsg-raw-format.log": {("kernel.log", "node"): ("pass", "3964")},
    "kernel-logs/xid-119-gsp-timeout.log": {
        ("kernel.gpu", "0000:9b:00.0"): ("fail", "Xid 119", " x5,")
    },
    "kernel-logs/xid-13-43-application-fault.log": {
        ("kernel.gpu", "0000:38:00.0"): ("pass", "Xid 13 x629,", "Xid 43 x7,")
    },
    "kernel-logs/amdgpu-ras-aca-apei.log": {
        ("kernel.gpu", "0000:01:00.0"): ("fail", "poison is consumed"),
        ("kernel.gpu", "0000:02:00.0"): ("fail", "bad pages 150", "128"),
        ("kernel.gpu", "0000:03:00.0"): ("warn", "Accelerator Check Architecture"),
        ("kernel.pcie", "0000:11:01.0"): ("warn", "recoverable", "PCIe error"),
    },
    "kernel-logs/mce-corrected.log": {
        ("kernel.host", "node"): ("warn", "corrected machine check,", "CPU:12", "MC60")
    },
    "kernel-logs/syslog-ib-link-flap.log": {
        ("kernel.nic", "ib6"): ("warn", "link down x6", "recovered")
    },
    "soft-roce/pcie/dmesg-aer.txt": AER,
    "soft-roce/pcie/kmsg-aer.txt": AER,
}


@pytest.mark.parametrize("name", CAPTURES)
def test_real_logs_give_the_expected_findings(check_log, captures, name):
    report, expected = check_log(captures / name), CAPTURES[name]
    assert problems(report) == {key: e[0] for key, e in expected.items() if e[0] != "pass"}
    for key, (_, *words) in expected.items():
        for word in words:
            assert word in only_finding(report, *key).message
