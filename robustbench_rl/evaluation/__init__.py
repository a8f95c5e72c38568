"""From a plan, through jobs and one rollout loop, to episode rows."""
