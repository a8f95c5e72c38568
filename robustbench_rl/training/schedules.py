"""How eps, kappa and other settings move over a run."""

import math

from robustbench_rl.specs.training import Settings

_BEND = 0.25  # share of the ramp that is curved


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(max(progress, 0.0), 1.0)


def ramp(shape: str, progress: float, foldings: float) -> float:
    """Rises from 0 to 1: curved at first, then along the curve's tangent."""
    t = min(max(progress, 0.0), 1.0)
    if shape == "linear":
        return t
    u = min(t / _BEND, 1.0)
    if shape == "quartic":
        curve, slope = u**4, 4 / _BEND
    else:
        top = math.expm1(foldings)
        curve, slope = math.expm1(foldings * u) / top, foldings * (top + 1) / top / _BEND
    return (curve + slope * max(t - _BEND, 0.0)) / (1 + slope * (1 - _BEND))


def eps_at(settings: Settings, step: int) -> float:
    """The eps of the ramp at this step, in the unit in which users give it."""
    elapsed, span = step / settings.steps - settings.ramp_start, settings.ramp_end - settings.ramp_start
    progress = elapsed / span if span else float(elapsed >= 0)
    return linear(settings.eps_start, settings.eps, ramp(settings.ramp, progress, settings.ramp_foldings))


def kappa_at(settings: Settings, step: int) -> float:
    end = settings.kappa if settings.kappa_end is None else settings.kappa_end
    return linear(settings.kappa, end, step / settings.steps / settings.kappa_share)


def lr_at(settings: Settings, progress: float, updates: int) -> float:
    """The learning rate at a share `progress` of the run, after so many updates."""
    warmth = min((updates + 1) / max(settings.warm_up * settings.updates(), 1), 1)
    return settings.lr * linear(1, settings.lr_end, (progress - settings.lr_hold) / (1 - settings.lr_hold)) * warmth
