"""The private interfaces of LiteRT that fedbeam uses."""

from typing import NamedTuple

from ai_edge_litert.interpreter import Interpreter


class SignatureTensors(NamedTuple):
    """From each name in a signature to the index of its tensor."""

    inputs: dict[str, int]
    outputs: dict[str, int]


def main_signature(interpreter: Interpreter) -> SignatureTensors:
    """The signature of the first subgraph, which `invoke` runs. Empty if it has none."""
    for key, signature in interpreter._get_full_signature_list().items():
        if interpreter._interpreter.GetSubgraphIndexFromSignature(key) == 0:
            return SignatureTensors(signature.get("inputs", {}), signature.get("outputs", {}))
    return SignatureTensors({}, {})
