"""``jaxref check``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from jaxref.api.progress import show_progress_bar
from jaxref.cli.options import ModelOptions, expand_option_groups
from jaxref.cli.outputs import Force, reject_unused_force, reserve_stdout, validate_outputs
from jaxref.cli.sources import SOURCE_HELP, CriterionOptions, SourceOptions
from jaxref.cli.terminal import print_text
from jaxref.errors import JaxrefError


def _create_file_option(help: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, metavar="FILE", help=help)


@expand_option_groups
def command(
    file: ModelOptions,
    sources: SourceOptions,
    criterion: CriterionOptions,
    actual: Annotated[
        list[str] | None, typer.Option(metavar="SRC", help=f"The device's tensors: {SOURCE_HELP}")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run on onednn, onnxruntime or tosa instead.")
    ] = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Check this output, not all of them.")
    ] = None,
    names: Annotated[
        Path | None, _create_file_option("A JSON object from the device's names to the model's.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Widen the bounds for tf32, bf16-operands, f16-accumulator, bf16-accumulator,"
            " winograd or flush-subnormals.",
        ),
    ] = None,
    json_file: Annotated[
        Path | None, _create_file_option("Write the report as JSON.", "--json")
    ] = None,
    html: Annotated[
        Path | None, _create_file_option("Write the report as one HTML page, with plots.")
    ] = None,
    junit: Annotated[Path | None, _create_file_option("Write the report as JUnit XML.")] = None,
    csv: Annotated[
        Path | None, _create_file_option("Write each sample's errors and verdicts as CSV.")
    ] = None,
    budget: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="The diagnosis timeout; 0 disables diagnosis."),
    ] = 30,
    explain: Annotated[
        bool, typer.Option("--explain", help="Print the arithmetic of the worst element.")
    ] = False,
    blind_spots: Annotated[
        bool, typer.Option("--blind-spots", help="List the faults that these inputs cannot detect.")
    ] = False,
    save_profile: Annotated[
        Path | None, _create_file_option("Write the diagnosed causes as a device profile.")
    ] = None,
    reproducer: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save a script for the first faulty operator."),
    ] = None,
    force: Force = False,
) -> None:
    """Check a device's outputs. With intermediates, each operator is checked in isolation."""
    from jaxref.api.checking import check
    from jaxref.api.files.sources import validate_batch_size
    from jaxref.api.reporting.report import EXIT_STATUS
    from jaxref.api.reporting.reproducer import list_reproducer_paths
    from jaxref.api.reporting.table import format_csv
    from jaxref.tensors import is_float
    from jaxref.tensors.io.files import read_json
    from jaxref.tensors.io.outputs import reject_duplicate_paths, write_report

    if bool(actual) == bool(target):
        raise JaxrefError(
            f"pass exactly one of --actual and --target; got {'both' if actual else 'neither'}"
        )
    if save_profile and not budget:
        raise JaxrefError("--save-profile has no effect: --budget 0 disables diagnosis")
    output_files = json_file, html, junit, csv, save_profile
    reject_unused_force(force, *output_files, reproducer)
    renames = None if names is None else read_json(names, dict[str, str])
    model = file.load()
    float_options = {"--allow": allow, "--rtol": criterion.rtol, "--atol": criterion.atol}
    if not any(is_float(spec.dtype) for spec in model.graph.tensors.values()):
        for option in (name for name, value in float_options.items() if value):
            raise JaxrefError(
                f"{option} has no effect: {model.graph.name} has no float tensor. Integers must be"
                " exact, unless --ulp allows a difference"
            )
    inputs = sources.read_inputs(model, renames)
    if inputs is None and actual and model.file.input_names:
        raise JaxrefError("--actual needs --input: the inputs that the device was given")
    if inputs is None:
        inputs = sources.generate_inputs(model)
    actual_tensors = None
    if actual:
        graph = model.bind(inputs)[0]
        actual_tensors = sources.read_actual(
            model, graph, actual, output or list(graph.outputs), renames
        )
    sources.storage.reject_unused()
    validate_batch_size(model, inputs, sources.storage, actual_tensors, renames)
    protected = [*file.list_paths(model), *sources.list_paths(), *filter(None, [names])]
    policy = validate_outputs(output_files, force, protected)
    if reproducer:
        reproducer_paths = list_reproducer_paths(reproducer)
        reject_duplicate_paths([*filter(None, output_files), *reproducer_paths])
        policy.validate_names(reproducer, [path.name for path in reproducer_paths])
    printed: list[str] = []

    def print_headline(report: object) -> None:
        printed.append(str(report).partition("\n")[0])
        with reserve_stdout(*output_files):
            print_text(printed[0])

    with show_progress_bar("Checking") as progress:
        report = check(
            model,
            inputs,
            actual_tensors,
            target=target,
            outputs=output or None,
            names=renames,
            allow=allow or (),
            budget=budget,
            progress=progress,
            before_diagnosis=print_headline,
            **vars(criterion),
        )
    data = report.to_json()
    with reserve_stdout(*output_files):
        print_text(str(report).partition("\n")[2] if printed else report)
        if not report.passed:
            sources.print_hints(str(report))
        if explain:
            print_text(f"\n{report.explain()}")
        if blind_spots and report.passed:
            undetected = report.blind_spots()
            data["blind_spots"] = [vars(coverage) for coverage in undetected]
            print_text(f"\nCatalogued faults that this check cannot detect: {len(undetected)}")
            print_text("\n".join(f"  {coverage}" for coverage in undetected))
        elif blind_spots:
            print_text("The check did not pass, so no undetected faults are listed.")
        if json_file:
            write_report(json_file, json.dumps(data, indent=2) + "\n", policy)
        if html:
            write_report(html, report.to_html(), policy)
        if junit:
            report.save_junit(junit, force=force)
        if csv:
            write_report(csv, format_csv(report.to_table()), policy)
        if save_profile and any(fault.cause for fault in report.faults):
            report.profile().save(save_profile, force=force, protected=protected)
        elif save_profile:
            print_text("No cause was found, so no profile is written.")
        if reproducer and any(fault.region for fault in report.faults):
            fault = next(fault for fault in report.faults if fault.region)
            report.save_reproducer(reproducer, fault, force=force, protected=protected)
        elif reproducer:
            print_text("No operator is at fault, so no reproducer is written.")
    raise typer.Exit(EXIT_STATUS[report.verdict])
