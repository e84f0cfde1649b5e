"""``python -m jaxref``."""

from jaxref.cli import main

if __name__ == "__main__":
    main()
