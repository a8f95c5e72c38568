"""Stable-Baselines3's agents, from files and from live models."""
