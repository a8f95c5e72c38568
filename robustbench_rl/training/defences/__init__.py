"""Robust losses: one file and one line in specs/catalogue.py each."""
