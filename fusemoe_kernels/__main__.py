"""`python -m fusemoe_kernels`."""

import sys

from fusemoe_kernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
