"""What the doctor says."""

from pydantic import computed_field

from preflight.model.report import MAX_TEXT, Record, Status, clip, worst


class Note(Record):
    """`fail`: the gate does not work, or does harm. `warn`: it works less well than it could."""

    part: str
    status: Status
    message: str
    remedy: str | None = None


class Diagnosis(Record):
    node: str
    findings: list[Note]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Status:
        return worst((note.status for note in self.findings), Status.UNKNOWN)


def ok(part: str, message: str) -> Note:
    return _note(part, Status.PASS, message)


def skip(part: str, message: str) -> Note:
    return _note(part, Status.SKIP, message)


def unknown(part: str, message: str, remedy: str) -> Note:
    return _note(part, Status.UNKNOWN, message, remedy)


def warn(part: str, message: str, remedy: str) -> Note:
    return _note(part, Status.WARN, message, remedy)


def fail(part: str, message: str, remedy: str) -> Note:
    return _note(part, Status.FAIL, message, remedy)


def _note(part: str, status: Status, message: str, remedy: str = "") -> Note:
    remedy = clip(remedy, MAX_TEXT)
    return Note(part=part, status=status, message=clip(message, MAX_TEXT), remedy=remedy or None)
