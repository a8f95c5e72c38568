"""From what users type to a threat."""

import copy
from typing import NamedTuple

from robustbench_rl.errors import UsageError
from robustbench_rl.specs.catalogue import LINF, THREATS
from robustbench_rl.specs.threats import known_threat, labelled
from robustbench_rl.threats.base import Norm, Threat
from robustbench_rl.user_code.fingerprints import Fingerprint, fingerprint
from robustbench_rl.user_code.imports import call_factory, described, is_call


class NamedThreat(NamedTuple):
    label: str  # as result files show it
    threat: Threat
    fingerprint: Fingerprint | None = None  # of a user's threat

    def with_step_share(self, share: float) -> "NamedThreat":
        if share == 1:
            return self
        limited = copy.copy(self.threat)
        limited.step_share, limited.has_bounds = share, False
        return self._replace(label=labelled(self.label, share), threat=limited)


def resolve_threat(request: str | Threat = LINF) -> NamedThreat:
    if isinstance(request, str) and not is_call(request):
        if (name := known_threat(request)) not in THREATS:
            raise UsageError(f"Name your threat as file.py:Class, not as {request}.")
        return NamedThreat(name, THREATS[name].make())
    threat = call_factory(request, Threat).value if isinstance(request, str) else request
    if not isinstance(threat, Threat) or not (isinstance(threat, Norm) or threat.disturbs):
        raise UsageError("A threat must be a robustbench_rl.Norm, or a Threat that defines observation or action.")
    # The brackets keep a user's threat from being taken for one of ours.
    return NamedThreat(described(threat), threat, fingerprint(threat))
