"""The kinds of action and the ranges of observations. Only this package tells the kinds apart. Imports no torch."""
