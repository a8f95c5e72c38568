"""The maths that training shares with the attacks that learn."""
