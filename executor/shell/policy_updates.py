"""Bringing a live sandbox in step with its policy's files, as after `executor policy allow`."""

from collections.abc import Callable

from executor.core.lifecycle import Lifecycle
from executor.model.errors import PolicyError
from executor.policy.schema import Policy
from executor.policy.source import PolicySource, differs_in_more_than_network
from executor.shell.notices import StandingNotice
from executor.shell.provider import ShellProvider

_NOT_LIVE = (
    "The policy has changed in more than its gate, hosts, services and ports, so this sandbox keeps the earlier one. "
    "The user can have a new sandbox take it: `executor serve close NAME`, or start the program again."
)


class PolicyUpdates:
    """`adapt` gives what the session makes of a policy as it was loaded."""

    def __init__(
        self,
        source: PolicySource,
        provider: ShellProvider,
        lifecycle: Lifecycle,
        adapt: Callable[[Policy], Policy] = lambda policy: policy,
    ) -> None:
        self._source = source
        self._provider = provider
        self._lifecycle = lifecycle
        self._adapt = adapt
        self._opened_with = source.policy
        self._note_warning()

    def take_in(self) -> None:
        """In the session's turn, before an action is planned."""
        notices, warning = self._provider.outbox.notices, self._source.warning
        try:
            if self._source.reload():
                # Half of a new policy could be its network without the files that it hides.
                if differs_in_more_than_network(self._source.policy, self._opened_with):
                    notices.append(_NOT_LIVE)
                else:
                    self._use(self._adapt(self._source.policy))
        except PolicyError as error:
            notices.append(
                f"The policy has changed and cannot be used, so the earlier one still applies: {error}"
            )
        if self._source.warning != warning:
            self._note_warning()

    def _use(self, policy: Policy) -> None:
        self._provider.use_network_of(policy)
        self._lifecycle.planner.use(policy)
        self._lifecycle.recorder.note_policy(policy)

    def _note_warning(self) -> None:
        warning = self._source.warning
        self._provider.policy_notices = [StandingNotice(warning, is_urgent=True)] if warning else []
