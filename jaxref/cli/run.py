"""``jaxref run``."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxref.api.progress import show_progress_bar
from jaxref.cli.options import ModelOptions, expand_option_groups
from jaxref.cli.outputs import Force
from jaxref.cli.sources import SourceOptions
from jaxref.cli.terminal import print_text
from jaxref.errors import JaxrefError


@expand_option_groups
def command(
    file: ModelOptions,
    sources: SourceOptions,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for NAME.npy files.")],
    precise: Annotated[
        bool, typer.Option("--precise", help="Write the float64 reference.")
    ] = False,
    all_tensors: Annotated[
        bool, typer.Option("--all-tensors", help="Write intermediates too.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Write raw NAME.bin files, and tensors.json.")
    ] = False,
    packed: Annotated[
        bool, typer.Option("--packed", help="Write all outputs to one raw file, outputs.bin.")
    ] = False,
    force: Force = False,
) -> None:
    """Compute a model's outputs. With no --input, random inputs are saved in DIR/inputs."""
    from jaxref.api.files import dpdk
    from jaxref.api.files.raw_output import run_to_raw
    from jaxref.api.files.sources import validate_batch_size

    if sources.dpdk and (raw or packed or precise or all_tensors):
        raise JaxrefError(
            "--dpdk is incompatible with --raw, --packed, --precise and --all-tensors"
        )
    model = file.load()
    provided_inputs = sources.read_inputs(model)
    inputs = sources.generate_inputs(model) if provided_inputs is None else provided_inputs
    validate_batch_size(model, inputs, sources.storage)
    protected = [*file.list_paths(model), *sources.list_paths()]
    if sources.dpdk:
        dpdk.write_files(model, out, inputs, sources.storage, force=force, protected=protected)
        print_text(_format_dpdk_instructions(out))
        sources.print_hints()
        return
    run: Callable[..., list[Any]] = partial(
        run_to_raw, model, storage=sources.storage, packed=packed
    )
    if not (raw or packed):
        sources.storage.reject_unused()
        run = model.run_to_folder
    with show_progress_bar("Running") as progress:
        written = run(
            out,
            inputs,
            precise=precise,
            intermediates=all_tensors,
            save_inputs=provided_inputs is None,
            progress=progress,
            force=force,
            protected=protected,
        )
    names = model.bind(inputs)[0].outputs
    outputs = [spec for spec in written if spec.name in names]
    suffix = f" and {len(written) - len(outputs)} intermediates" if all_tensors else ""
    print_text(f"Wrote {', '.join(f'{spec.name} ({spec})' for spec in outputs)}{suffix} to {out}")
    sources.print_hints()


def _format_dpdk_instructions(directory: Path) -> str:
    from jaxref.api.files.dpdk import INPUT_FILE, OUTPUT_FILE, REFERENCE_FILE

    output = directory / OUTPUT_FILE
    file_list = f"--filelist MODEL,{directory / INPUT_FILE},{output}"
    return (
        f"Wrote the files for dpdk-test-mldev. To get an output for jaxref check, delete any"
        f" earlier {output}*, and give no reference:\n  {file_list}\n"
        f"With a reference, DPDK does the comparison. If that fails it does not write {output},"
        f" so an existing one is stale:\n  {file_list},{directory / REFERENCE_FILE}"
    )
