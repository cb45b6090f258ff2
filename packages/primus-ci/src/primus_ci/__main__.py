from primus_ci.cli import main

raise SystemExit(main())
