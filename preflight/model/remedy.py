"""What to do about a problem, as a code and in words."""

from dataclasses import dataclass

from preflight.model.report import ACTIONS, Action


@dataclass(frozen=True)
class Remedy:
    """An action, and the text that tells a person how to take it.

    A server may reboot, reset or power-cycle a node with nobody there. So name those actions only
    for a fault that they can cure, and never for a setting, a cable or cooling.
    """

    action: Action
    text: str

    def plus(self, advice: str) -> "Remedy":
        """Return the remedy with a further sentence."""
        return Remedy(self.action, f"{self.text} {advice}")


FILE_A_BUG = Remedy("none", "Please file a bug. The node is not at fault.")


def action_rank(action: Action | None) -> int:
    """Return a sort key that puts the action to take first. A missing one counts as `inspect`."""
    return ACTIONS.index(action or "inspect")
