"""`python -m splitfire`."""

from splitfire.cli.main import main

main()
