"""Results as JSON data."""

import math
from typing import Any


def to_json_data(data: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with the strings "nan", "inf" and "-inf"."""
    if isinstance(data, dict):
        return {key: to_json_data(value) for key, value in data.items()}
    if isinstance(data, tuple | list):
        return [to_json_data(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
