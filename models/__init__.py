"""Model cards and weights, installed as `robustbench_rl.bundled_models`."""
