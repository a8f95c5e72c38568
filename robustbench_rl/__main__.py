import sys

from robustbench_rl.cli.main import main

sys.exit(main())
