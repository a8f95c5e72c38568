"""Statistics and tables made from episode rows. Imports no torch."""
