"""How each kind of agent acts."""
