import sys

from anyloader._cli import main

sys.exit(main())
