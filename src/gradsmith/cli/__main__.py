"""`python -m gradsmith.cli`."""

from gradsmith.cli import main

raise SystemExit(main())
