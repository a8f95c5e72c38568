"""The schema of rows, their store, statistics and ranks. Imports no torch."""
