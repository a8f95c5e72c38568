"""Attack suites, installed as `robustbench_rl.bundled_attacks`."""
