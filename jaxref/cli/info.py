"""``jaxref info``."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxref.cli.options import ModelOptions, expand_option_groups
from jaxref.cli.outputs import Force, reject_unused_force, reserve_stdout
from jaxref.cli.terminal import print_text
from jaxref.errors import UnsupportedError

if TYPE_CHECKING:
    from jaxref.api.model import Model
    from jaxref.tensors import TensorSpec


@expand_option_groups
def command(
    file: ModelOptions,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Write the tensors' descriptors, for --spec."),
    ] = None,
    workload: Annotated[
        bool, typer.Option("--workload", help="Show the graph as XLA compiles it.")
    ] = False,
    benchdnn: Annotated[
        bool,
        typer.Option("--benchdnn", help="oneDNN graphs: print each operator's benchdnn problem."),
    ] = False,
    force: Force = False,
) -> None:
    """Show a model's inputs, outputs and operators."""
    from jaxref.api.workload import describe_unsupported_workload
    from jaxref.tensors import Descriptor

    reject_unused_force(force, json_file)
    compiled = None
    try:
        model = file.load()
        specs = (*model.inputs, *model.outputs)
    except UnsupportedError as error:
        if not workload:
            raise
        # The files that the model refers to are unknown, so --force must not overwrite any.
        specs, lines, protected, force = (), [], [file.model], False
        compiled = describe_unsupported_workload(error)
    else:
        lines = model.file.list_tool_commands("benchdnn") if benchdnn else _format_summary(model)
        protected, compiled = file.list_paths(model), model.workload if workload else None
    if json_file:
        data = compiled.to_json() if compiled else None
        Descriptor(specs).write(json_file, data, force=force, protected=protected)
    with reserve_stdout(json_file):
        print_text("\n".join(lines if compiled is None else [*lines, str(compiled)]))
    raise typer.Exit(2 if compiled and compiled.unsupported else 0)


def _format_summary(model: "Model") -> list[str]:
    specs_by_role = {"input": model.inputs, "output": model.outputs}
    kinds = Counter(source.kind for source in model.graph.sources)
    return [
        f"{model.graph.name} ({model.graph.format})",
        *(
            f"{role:7} {spec.name}  {spec}  {_format_details(spec)}"
            for role in specs_by_role
            for spec in specs_by_role[role]
        ),
        "operators: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()),
    ]


def _format_details(spec: "TensorSpec") -> str:
    parts = (
        spec.layout,
        f"{spec.size:,} elements",
        f"{spec.nbytes:,} bytes",
        spec.strides and f"strides {list(spec.strides)}",
        spec.tag and f"stored as {spec.tag}",
        spec.quantization,
        spec.aliases and f"also called {', '.join(spec.aliases)}",
    )
    return ", ".join(str(part) for part in parts if part)
