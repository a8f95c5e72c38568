"""Training a World Model, stage by stage."""
