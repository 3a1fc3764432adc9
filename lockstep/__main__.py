"""`python -m lockstep` is the `lockstep` command."""

import sys

from lockstep.deploy.commands.cli import main

sys.exit(main())
