"""Curriculum recipes, installed as `robustbench_rl.bundled_recipes`."""
