"""Learning from a teacher's scores in place of rewards."""
