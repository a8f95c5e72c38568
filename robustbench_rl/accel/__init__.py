"""All that exists only for speed. No algorithm is in here."""
