"""Finds an intrinsic's parameters by name."""

import re

import numpy as np

from fedbeam.core.aggregation.arguments import Config, Parameter


class Parameters:
    """The parameters of one config that are not yet taken.

    Each is named after its tensor in the server's state, where two intrinsics need two names for
    their epsilons. So a name may have a prefix, as in `visits/epsilon`, and those that are not
    recognised are taken in order.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._left = dict(enumerate(config.parameters))

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def number(self, name: str) -> float:
        """Takes the number that is called `name`."""
        position = self._find(name)
        self._config.require(position is not None, f"a parameter named {name}")
        assert position is not None
        return self._scalar(self._left.pop(position), name)

    def numbers(self, *names: str, optional: str = "") -> list[float]:
        """Takes all that are left, which must be one number for each of `names`.

        `optional` is a further name that the intrinsic knows, for the error message.
        """
        need = f"these parameters, a number each: {', '.join(names) or 'none'}"
        need += f"; a further number must be named {optional}" if optional else ""
        found = ", ".join(repr(name) for name, _ in self._left.values()) or "none"
        self._config.require(len(self._left) == len(names), f"{need}; found {found}")
        named = {name: self.number(name) for name in names if self.has(name)}
        others = [name for name in names if name not in named]
        for name, parameter in zip(others, self._left.values(), strict=True):
            named[name] = self._scalar(parameter, name)
        self._left = {}
        return [named[name] for name in names]

    def domain(self) -> list[np.ndarray] | None:
        """Takes `key_names` and the tensor that each of them names; None if there is no domain."""
        position = self._find("key_names")
        if position is None:
            texts = (at for at, (_, value) in self._left.items() if value.dtype.kind == "O")
            if (position := next(texts, None)) is None:
                return None
        names = self._left.pop(position).value
        self._config.require(names.dtype.kind == "O" or not names.size, "key_names to be strings")
        tensors = []
        for offset, listed in enumerate(names.ravel(), 1):
            name = listed.decode(errors="replace") if isinstance(listed, bytes) else listed
            named = (at for at, parameter in self._left.items() if parameter.name == name)
            at = next(named, position + offset)
            self._config.require(at in self._left, f"a domain for the key {name!r}")
            tensors.append(self._left.pop(at).value)
        return tensors

    def _find(self, name: str) -> int | None:
        pattern = re.compile(rf"(.*[^A-Za-z0-9])?{name}(:0)?")
        return next((at for at, each in self._left.items() if pattern.fullmatch(each.name)), None)

    def _scalar(self, parameter: Parameter, name: str) -> float:
        value = parameter.value
        self._config.require(value.size == 1 and value.dtype.kind in "iuf", f"one number as {name}")
        return float(value.item())
