import os
import sys

# `python -m` puts the working folder first, where a project's yaml.py or plugin would be loaded into us.
if sys.path and os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], "."):
    del sys.path[0]

from preflight.cli import main

main()
