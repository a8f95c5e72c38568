"""Stable-Baselines3: its files, its live models and the RL Zoo's folders."""
