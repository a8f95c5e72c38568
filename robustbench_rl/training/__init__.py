"""Learners, robust losses and the loop that runs them."""
