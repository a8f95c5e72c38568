"""Model cards, downloads and importers."""
