"""`python -m o2bjax`."""

from o2bjax.cli import main

raise SystemExit(main())
