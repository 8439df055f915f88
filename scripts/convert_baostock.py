#!/usr/bin/env python
"""The same as `qlib-film convert`."""

import sys

from qlib_film.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
