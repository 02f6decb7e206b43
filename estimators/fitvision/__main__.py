"""``python -m fitvision``."""

import sys

from fitvision._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
