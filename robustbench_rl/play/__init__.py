"""The one play loop, for evaluation, for attacks that learn and for training."""
