"""Every training setting and its defaults. Imports no torch."""
