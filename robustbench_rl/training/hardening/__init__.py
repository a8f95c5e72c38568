"""What a robust phase adds to a learner."""
