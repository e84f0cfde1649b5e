"""Graphs of core operators as plain frozen data, and their construction."""

from jaxref.graph.builder import GraphBuilder, Symbol
from jaxref.graph.structure import Graph, Node, Requirement, SourceOperator

__all__ = ["Graph", "GraphBuilder", "Node", "Requirement", "SourceOperator", "Symbol"]
