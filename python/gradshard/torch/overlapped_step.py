"""A step that the progress thread finishes while the program continues."""

import weakref

from .._engine import Cluster, Error, StepReport, Table, Ticket

# The steps that no backward pass has followed yet.
recent_steps: "weakref.WeakSet[OverlappedStep]" = weakref.WeakSet()


class OverlappedStep:
    """If it is rejected, the engine makes its gradient pending again, possibly after `zero_grad`.

    The next backward pass discards that gradient first, so that it does not join another batch's.
    """

    def __init__(self, cluster: Cluster, ticket: Ticket[StepReport], tables: list[Table]) -> None:
        self.cluster, self._tables = cluster, tables
        self._ticket: Ticket[StepReport] | None = ticket
        self.report: StepReport | None = None
        self.error: Error | None = None
        self.is_gradient_obsolete = False
        recent_steps.add(self)

    def finish(self) -> None:
        """Sets `report` or `error`, and discards a rejected gradient that is obsolete."""
        if self._ticket is not None:
            try:
                self.report = self._ticket.wait()
            except Error as error:
                self.error = error
            self._ticket = None
        if self.is_gradient_obsolete:
            recent_steps.discard(self)
            if self.error is not None:
                tables, self._tables = self._tables, []
                for table in tables:
                    if table.has_pushes:
                        table.discard_pushes()


def finish_recent_steps(cluster: Cluster, is_new_gradient: bool) -> None:
    for step in list(recent_steps):
        if step.cluster == cluster:
            step.is_gradient_obsolete |= is_new_gradient
            step.finish()
