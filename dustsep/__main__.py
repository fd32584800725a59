"""`python -m dustsep`."""

from dustsep.app.cli import main

raise SystemExit(main())
