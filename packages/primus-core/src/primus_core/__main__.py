import os

from primus_core.cli import main

if os.environ.pop("_PRIMUS_ENDS_WITH_STDIN", None):  # in a container that `launch/devices.py` started
    from primus_core.launch.local import die_with_stdin

    die_with_stdin()
raise SystemExit(main())
