"""`python -m joulewire`, which is the `joulewire` command."""

from joulewire._cli import main

main()
