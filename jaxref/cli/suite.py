"""``jaxref suite``."""

import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxref.api.progress import show_progress_bar
from jaxref.cli.options import parse_format_options
from jaxref.cli.outputs import Force, reject_unused_force, reserve_stdout, validate_outputs
from jaxref.cli.terminal import print_text
from jaxref.errors import JaxrefError

if TYPE_CHECKING:
    from jaxref.api.reporting.junit import Outcome


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="TOSA tests, models, directories, or benchdnn batch files."
        ),
    ],
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check onednn, onnxruntime or tosa.")
    ] = None,
    match: Annotated[
        str | None,
        typer.Option("--filter", metavar="REGEX", help="Run the cases whose names contain this."),
    ] = None,
    shard: Annotated[
        str,
        typer.Option(metavar="I/N", help="Run the I-th of every N cases, on one of N machines."),
    ] = "1/1",
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", help="Worker processes. Default: one per core.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="For cases without stored inputs. Default: 0.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of the format, such as level=none."),
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="List passed and skipped cases too.")
    ] = False,
    force: Force = False,
) -> None:
    """Run and check many cases. An error in one case does not stop the others."""
    from jaxref.api.reporting.junit import write_junit
    from jaxref.api.suites.runner import list_suite_files, run_suite

    shard_match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if shard_match is None:
        raise JaxrefError(f"--shard must be I/N, such as 2/4; got {shard!r}")
    options = parse_format_options(option)
    reject_unused_force(force, junit)
    # Without --force, no file that a suite reads is replaceable, so none needs listing.
    policy = validate_outputs([junit], force, list_suite_files(paths, options) if force else paths)
    with reserve_stdout(junit), show_progress_bar("Cases") as update_progress:

        def progress(outcome: "Outcome", completed_count: int, total: int) -> None:
            if verbose or outcome.status not in ("pass", "skipped"):
                details = textwrap.indent(outcome.message, "    ")
                print_text(f"{outcome.status.upper()} {outcome.name}\n{details}".rstrip())
            if update_progress is not None:
                update_progress(completed_count, total)

        report = run_suite(
            paths,
            target=target,
            match=match,
            shard=(int(shard_match[1]), int(shard_match[2])),
            jobs=jobs,
            seed=seed,
            progress=progress,
            options=options,
        )
    with reserve_stdout(junit):
        print_text(report)
    if junit:
        write_junit(junit, "jaxref suite", report.outcomes, policy)
    raise typer.Exit(report.exit_status)
