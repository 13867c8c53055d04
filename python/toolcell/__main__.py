"""`python -m toolcell`."""

from toolcell.cli import main

if __name__ == "__main__":
    main()
