import sys

from raylite.rllib._cli import main

sys.exit(main())
