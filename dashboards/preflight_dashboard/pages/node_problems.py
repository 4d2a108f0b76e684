"""A node's problems as its page shows them: numbered, in pages, and each with a mark."""

from collections.abc import Iterable

from preflight.model.problems import Problem
from preflight.model.report import Status

PER_PAGE = 25


class ShownProblem(Problem):
    number: int = 0

    @property
    def page(self) -> int:
        return (self.number - 1) // PER_PAGE + 1

    @property
    def status(self) -> Status:
        if self.severity == "blocked" or self.silence:
            return Status.FAIL
        is_unknown = self.severity == "unknown" or self.code == "unreadable"
        return Status.UNKNOWN if is_unknown else Status.WARN

    @property
    def word(self) -> str:
        if self.metric:
            return "Slow once" if self.wants_retest and self.status is Status.WARN else "Slow"
        return {Status.FAIL: "Failed", Status.WARN: "Warning"}.get(self.status, "Unknown")


def numbered(problems: Iterable[Problem]) -> list[ShownProblem]:
    return [ShownProblem(**dict(each), number=number) for number, each in enumerate(problems, 1)]
