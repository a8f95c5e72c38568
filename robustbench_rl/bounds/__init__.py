"""Guaranteed limits on a network's scores over a box of observations."""
