"""Games behind one small interface. Imports no torch."""
