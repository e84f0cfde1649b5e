"""Replacing spelled-out softmax, log-softmax, layer norm and RMS norm by their core operators.

Step by step, the errors of a sum and of its terms count as independent, and a kernel may use only
the reference's own formula. The rule of the whole operator covers the forms that kernels use.

Only float32 and float64 arithmetic is replaced: the rules assume that working precision, and a
function that rounds each step to 16 bits would fail them.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from jaxref import ops
from jaxref.graph.builder import Symbol
from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.rounding import F32, F64, Tensor
from jaxref.passes.recognition_terms import Axes, Term
from jaxref.passes.rewriting import remove_unused_nodes, rewrite_graph


@dataclass(frozen=True)
class _Match:
    """A call of ``operator`` that equals a node's result."""

    kind: str
    operator: Callable[..., Tensor]
    operands: tuple[Term, ...]
    attributes: Mapping[str, Any]


def recognize_operators(graph: Graph, *, merges_casts: bool = True) -> Graph:
    """Return ``graph`` with one node for each spelled-out operator. The function is unchanged.

    ``merges_casts`` takes two widenings of one tensor as the same. Their gradients are rounded
    separately, so a graph that will be differentiated must keep them.
    """
    matches = {x: match for x in graph.nodes if (match := _match_node(graph, x, merges_casts))}
    if not matches:
        return graph

    def rewrite_node(node: Node, symbols: Mapping[str, Symbol]) -> Tensor | None:
        if (match := matches.get(node)) is None:
            return None
        with symbols[node.reads[0]].builder.source(node.source.name, match.kind):
            x, *others = (term.build_operand(symbols) for term in match.operands)
            return match.operator(x, *others, **match.attributes)

    return remove_unused_nodes(rewrite_graph(graph, rewrite_node))


def _match_node(graph: Graph, node: Node, merges_casts: bool) -> _Match | None:
    if node.operator.name not in ("divide", "multiply", "subtract"):
        return None
    if graph.tensors[node.output].dtype not in (F32, F64):
        return None
    root = Term.create_root(graph, node.output, merges_casts)
    return _match_softmax(root) or _match_log_softmax(root) or _match_norm(root)


def _match_softmax(root: Term) -> _Match | None:
    """``exp(z) / sum(exp(z))``."""
    for numerator, denominator in _list_quotients(root):
        match numerator.get_operands("exp"), denominator.get_reduction("reduce_sum"):
            case [Term() as z], (terms, axes) if z.is_full and terms.get_operands("exp") == [z]:
                return _Match("softmax", ops.softmax, (_remove_shift(z, axes),), {"axis": axes})
    return None


def _match_log_softmax(root: Term) -> _Match | None:
    """``z - log(sum(exp(z)))``."""
    match root.get_operands("subtract"):
        case [Term() as z, Term() as offset]:
            for total in _list_terms(offset, "log"):
                match total.get_reduction("reduce_sum"):
                    case (terms, axes) if z.is_full and terms.get_operands("exp") == [z]:
                        x = _remove_shift(z, axes)
                        return _Match("log_softmax", ops.log_softmax, (x,), {"axis": axes})
    return None


def _remove_shift(z: Term, axes: Axes) -> Term:
    """Return ``x`` if ``z`` is ``x - max(x)`` over ``axes``, and else ``z``."""
    match z.get_operands("subtract"):
        case [Term() as x, Term() as shift]:
            # The result does not depend on the shift, so neither does its gradient.
            match shift.get_operands("straight_through"):
                case [Term() as value, _]:
                    shift = value
            if _remove_limit(shift, -math.inf).get_reduction("reduce_max") == (x, axes):
                return x
    return z


def _remove_limit(term: Term, limit: float) -> Term:
    """Return ``x`` if ``term`` is ``maximum(x, limit)``, and else ``term``."""
    for x, other in permutations(term.get_operands("maximum"), 2):
        if other == limit and isinstance(x, Term):
            return x
    return term


def _list_quotients(term: Term) -> Iterator[tuple[Term, Term]]:
    """Yield the numerator and denominator of ``a / b`` or ``a * (1 / b)``."""
    pairs: list[Any] = [term.get_operands("divide")]
    for a, b in permutations(term.get_operands("multiply"), 2):
        pairs.append([a, _get_reciprocal_operand(b)])
    for pair in pairs:
        match pair:
            case [Term() as numerator, Term() as denominator]:
                yield numerator, denominator


def _get_reciprocal_operand(term: Term | float) -> Term | None:
    if isinstance(term, Term):
        match term.get_operands("divide") or [1, *term.get_operands("reciprocal")]:
            case [1, Term() as x]:
                return x
    return None


def _match_norm(root: Term) -> _Match | None:
    """``x / sqrt(mean(x**2) + epsilon)`` or its centred form, with an optional factor ``gamma``."""
    for deviation, radicand, gamma in _list_scalings(root):
        statistic, epsilon = radicand, 0.0
        for term, number in permutations(radicand.get_operands("add"), 2):
            if isinstance(term, Term) and isinstance(number, float) and 0 <= number < math.inf:
                statistic, epsilon = term, number
        if not deviation.is_full:
            continue
        attributes: dict[str, Any] = {"epsilon": epsilon}
        if (centred := _match_centred(deviation)) and _match_variance(statistic) == centred:
            attributes["axis"] = centred[1]
            return _Match("layer_norm", ops.normalize, (centred[0], *gamma), attributes)
        if (squares := _match_mean(statistic)) and _get_square_base(squares[0]) == deviation:
            attributes |= {"axis": squares[1], "center": False}
            return _Match("rms_norm", ops.normalize, (deviation, *gamma), attributes)
    return None


def _list_scalings(root: Term) -> Iterator[tuple[Term, Term, tuple[Term, ...]]]:
    """Yield each reading of ``root`` as ``x / sqrt(radicand)``, times none or one ``gamma``."""
    for x, radicand in _list_root_quotients(root):
        yield x, radicand, ()
        for factor, gamma in _list_factors(x):
            yield factor, radicand, (gamma,)
    for x, scale in _list_factors(root):
        for gamma, radicand in _list_root_quotients(scale):
            yield x, radicand, (gamma,)


def _list_factors(term: Term) -> list[tuple[Term, ...]]:
    return list(permutations(_list_terms(term, "multiply"), 2))


def _list_terms(term: Term, operator_name: str) -> list[Term]:
    """Return the operands that are tensors, if the named operator computes ``term``."""
    return [x for x in term.get_operands(operator_name) if isinstance(x, Term)]


def _list_root_quotients(term: Term) -> Iterator[tuple[Term, Term]]:
    """Yield ``x`` and ``radicand`` of ``x / sqrt(radicand)``, however it is spelled."""
    for x, denominator in _list_quotients(term):
        if (radicand := _get_base(denominator, "sqrt", 0.5)) is not None:
            yield x, radicand
    for x, factor in _list_factors(term):
        if (radicand := _get_base(factor, "rsqrt", -0.5)) is not None:
            yield x, radicand


def _get_base(term: Term, operator_name: str, exponent: float) -> Term | None:
    """Return ``x`` if ``term`` is ``x ** exponent``, which the named operator also computes."""
    match term.get_operands("power") or [*term.get_operands(operator_name), exponent]:
        case [Term() as x, float() as number] if number == exponent:
            return x
    return None


def _get_square_base(term: Term) -> Term | None:
    match term.get_operands("multiply") or term.get_operands("power"):
        case [Term() as x, other] if other == (x if term.get_operands("multiply") else 2):
            return x
    return None


def _match_mean(term: Term) -> tuple[Term, Axes] | None:
    """Return ``x`` and ``axes`` of ``mean(x, axes)`` or ``sum(x, axes) / count``."""
    scalings = [(term.get_operands("divide"), False)]
    scalings += [(list(x), True) for x in permutations(term.get_operands("multiply"), 2)]
    for operands, is_product in scalings:
        match operands:
            case [Term() as total, float() as number] if found := total.get_reduction("reduce_sum"):
                count = math.prod(term.root_shape[axis] for axis in found[1])
                if not is_product and number == count:
                    return found
                if is_product and math.isfinite(number) and number.as_integer_ratio() == (1, count):
                    return found
    return term.get_reduction("reduce_mean")


def _match_centred(term: Term) -> tuple[Term, Axes] | None:
    """Return ``x`` and ``axes`` of ``x - mean(x, axes)``."""
    match term.get_operands("subtract"):
        case [Term() as x, Term() as mean] if (found := _match_mean(mean)) and found[0] == x:
            return found
    return None


def _match_variance(term: Term) -> tuple[Term, Axes] | None:
    """Return ``x`` and ``axes`` of ``mean((x - mean(x))**2)`` or ``mean(x**2) - mean(x)**2``."""
    term = _remove_limit(term, 0)
    if (squares := _match_mean(term)) and (deviation := _get_square_base(squares[0])):
        centred = _match_centred(deviation)
        return centred if centred and centred[1] == squares[1] else None
    match term.get_operands("subtract"):
        case [Term() as first, Term() as second]:
            squares, mean = _match_mean(first), _get_square_base(second)
            if squares and mean and (found := _match_mean(mean)):
                return found if found == (_get_square_base(squares[0]), squares[1]) else None
    return None
