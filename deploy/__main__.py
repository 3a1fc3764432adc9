"""`python -m deploy` is the `lockstep` command, for a checkout that is not installed."""

import sys

from deploy.cli import main

sys.exit(main())
