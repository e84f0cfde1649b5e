"""The calibration of the error rules: ``python -m benchmarks.error_model``.

Each cell gives the RMS of error / standard deviation and the largest error / bound, for the worst
conforming kernel. The exit status is 1 if a kernel fails, or if a rule is too loose and is not in
``LOOSE_RULES``. ``--mutate`` halves and doubles each constant, and lists the survivors.
"""

import argparse
import json
import sys

from benchmarks.error_model_cases import CASES, COLUMNS, LOOSE_RULES
from benchmarks.error_model_measuring import (
    RECORD_PATH,
    find_loose_reason,
    is_too_loose,
    measure_case,
)
from benchmarks.error_model_mutation import run_mutants


def format_cell(case, column, measurement):
    cell = f"{measurement.rms_score:.2f} / {measurement.max_ratio:.2f}"
    cell = "exact" if measurement.is_exact else cell
    if not measurement.passes:
        return f"{cell} TOO TIGHT"
    if not is_too_loose(measurement, column):
        return cell
    reason = find_loose_reason(case, column)
    return (
        f"{cell} loose ({list(LOOSE_RULES).index(reason) + 1})" if reason else f"{cell} TOO LOOSE"
    )


def print_table():
    """Print the table, and return the ratios by case and column, and the number of problems."""
    print("| Rule |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 1) + "|")
    ratios, problem_count = {}, 0
    for case in CASES:
        row = {column: measure_case(case, column) for column in case.columns}
        cells = [format_cell(case, x, row[x]) if x in row else "" for x in COLUMNS]
        print(f"| {case.name} |", " | ".join(cells), "|", flush=True)
        problem_count += sum("TOO" in cell for cell in cells)
        ratios[case.name] = {column: [float(f"{x:.3g}") for x in row[column][:2]] for column in row}
    print("", *(f"({index}) {reason}" for index, reason in enumerate(LOOSE_RULES, 1)), sep="\n")
    return ratios, problem_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help=f"also rewrite {RECORD_PATH.name}")
    parser.add_argument("--mutate", nargs="?", const="", metavar="FILE", help="only in this file")
    arguments = parser.parse_args()
    if arguments.mutate is not None:
        return run_mutants(arguments.mutate)
    ratios, problem_count = print_table()
    if arguments.record:
        lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in ratios.items())
        RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(problem_count > 0)


if __name__ == "__main__":
    sys.exit(main())
