"""A study: every method from every seed on every game, and the table that compares them."""
