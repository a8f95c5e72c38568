"""A search in copies of the game, guided by what earlier searches found."""
