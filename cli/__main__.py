"""`python -m oarlock.cli`."""

from oarlock.cli.main import main

raise SystemExit(main())
