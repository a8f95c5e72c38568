"""What an attacker may do: one file for each family of threats."""
