"""``jaxref compare``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from jaxref.cli.options import expand_option_groups
from jaxref.cli.outputs import Force, reject_unused_force, reserve_stdout, validate_outputs
from jaxref.cli.sources import CriterionOptions, RawOptions
from jaxref.cli.terminal import print_text


@expand_option_groups
def command(
    actual: Annotated[Path, typer.Argument(help="A .npy, .npz, .safetensors or raw file.")],
    expected: Annotated[Path, typer.Argument(help="The reference, in any of those formats.")],
    criterion: CriterionOptions,
    raw: RawOptions,
    tensor: Annotated[
        str | None, typer.Option(metavar="NAME", help="The tensor in an archive or --spec.")
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the statistics as JSON.")
    ] = None,
    force: Force = False,
) -> None:
    """Compare two tensors, exactly unless given a criterion. NAME= is actual= or expected=."""
    from jaxref.api.compare import compare
    from jaxref.tensors.io.outputs import write_report

    reject_unused_force(force, json_file)
    policy = validate_outputs([json_file], force, filter(None, (actual, expected, raw.spec)))
    result = compare(
        actual, expected, storage=raw.create_storage(), tensor=tensor, **vars(criterion)
    )
    with reserve_stdout(json_file):
        print_text(result)
    if json_file:
        write_report(json_file, json.dumps(result.to_json(), indent=2) + "\n", policy)
    raise typer.Exit({"pass": 0, "fail": 1, "inconclusive": 3}[result.verdict])
