"""The records that describe an evaluation, a phase and a curriculum, and their defaults. Imports no torch."""
