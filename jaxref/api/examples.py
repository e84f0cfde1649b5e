"""The example data that is distributed with the package."""

from pathlib import Path


def example(name: str) -> Path:
    """Return the path of the file ``data/<name>``, in an installed package or in a checkout."""
    package = Path(__file__).parent.parent
    installed_path = package / "data" / name
    return installed_path if installed_path.exists() else package.parent / "data" / name
