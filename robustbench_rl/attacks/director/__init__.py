"""An attack that learns which way to push the action (PA-AD: Sun et al., 2022)."""
