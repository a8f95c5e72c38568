"""The learners, each in a file that reads like its paper."""
