"""`python -m lrsearch`, which is also what torchrun starts."""

from lrsearch.cli import main

if __name__ == "__main__":
    main()
