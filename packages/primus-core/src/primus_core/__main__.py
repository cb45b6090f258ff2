from primus_core.cli import main

raise SystemExit(main())
