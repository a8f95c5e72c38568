"""The certificate of policy smoothing (Kumar, Levine and Feizi, 2022): a bound on the mean return under attack."""

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
_THRESHOLDS = 48  # evenly spaced among the sorted returns, and as many again that crowd towards the lowest


def certified_return(returns: NDArray[np.float64], least: float, ratio: float) -> float:
    """No attacker whose changes have a length of `ratio` deviations of the noise can lower the mean below this.

    `returns` are of unattacked episodes, and `least` is the lowest that the game can give. With the probability
    CONFIDENCE, the chance of reaching the k-th lowest return is at least a quantile of a beta distribution, for all
    the thresholds together. An attack turns such a chance p into no less than Phi(Phi^-1(p) - ratio).
    """
    from scipy.special import betaincinv, ndtr, ndtri  # slow to import

    count = len(returns)
    spaced = np.geomspace(1, count, _THRESHOLDS), np.linspace(1, count, _THRESHOLDS)
    ranks = np.unique(np.concatenate(spaced).round().astype(int))
    chances = betaincinv(count - ranks + 1, ranks, (1 - CONFIDENCE) / len(ranks))
    rises = np.diff(np.sort(returns)[ranks - 1], prepend=least)
    return float(least + rises @ ndtr(ndtri(chances) - ratio))
