import sys

from anyloader.cli import main

sys.exit(main())
