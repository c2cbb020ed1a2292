"""`python -m o2bjax`."""

from o2bjax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
