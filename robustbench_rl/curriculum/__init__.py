"""The outer loop that hardens an agent phase by phase."""
