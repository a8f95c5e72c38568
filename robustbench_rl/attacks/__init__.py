"""Ways to choose a perturbation of what an agent sees."""
