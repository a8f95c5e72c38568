"""Importing, blaming and fingerprinting the code that users bring. Imports no torch."""
