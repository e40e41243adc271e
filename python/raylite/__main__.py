"""`python -m raylite` is the `raylite` command."""

import sys

from raylite._cli import main

if __name__ == "__main__":
    sys.exit(main())
