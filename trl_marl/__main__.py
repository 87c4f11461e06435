"""``python -m trl_marl``: the command line, in the form that ``torchrun -m`` needs."""

import sys

from trl_marl.cli import main

if __name__ == "__main__":
    sys.exit(main())
