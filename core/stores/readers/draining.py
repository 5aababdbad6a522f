"""Reads a user's providers, once, so that a simulation sees fixed examples and can be resumed."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from fedbeam.core import user_code
from fedbeam.core.errors import InputError
from fedbeam.core.stores.providers import ExternalDatasetIterator, ExternalDatasetProvider

KEY = "data.provider"
MAX_CLIENT_BYTES = 1 << 30

_RECORDS_AT_ONCE = 256
_SHARES = 32


@dataclasses.dataclass(frozen=True)
class ProviderSource:
    """What any worker needs to read `data.provider`."""

    reference: str
    selectors: Sequence[bytes]
    limit: int
    code: user_code.Bundle
    shares: int = 1
    """Among how many workers the clients are shared out. Each builds the mapping for itself."""

    @staticmethod
    def of(reference: str, selectors: Sequence[bytes], limit: int) -> "ProviderSource":
        user_code.load(reference, KEY)
        return ProviderSource(
            reference, list(dict.fromkeys(selectors)), limit, user_code.Bundle.of()
        )

    def for_other_processes(self) -> "ProviderSource":
        return dataclasses.replace(self, shares=_SHARES, code=user_code.Bundle.of([self.reference]))


class Providers:
    """The mapping that `data.provider` names. A provider is looked up only to be read."""

    def __init__(self, source: ProviderSource):
        source.code.install()
        self._limit = source.limit
        found = user_code.load(source.reference, KEY)
        try:
            self._mapping = found() if callable(found) else found
        except Exception as error:
            raise InputError(f"{KEY} raised {type(error).__name__}: {error}") from error
        if not isinstance(self._mapping, Mapping):
            raise InputError(
                f"{KEY} must be a mapping from client id to ExternalDatasetProvider, or a function "
                f"that returns one; found {type(self._mapping).__name__}"
            )
        self._keys = {str(key): key for key in self._mapping}
        if len(self._keys) < len(self._mapping) or "" in self._keys:
            raise InputError(f"{KEY}: client ids must differ as text, and must not be empty")
        self.ids = sorted(self._keys)

    def drain(self, client: str, selector: bytes) -> list[bytes] | str:
        """All of a client's records for a selector or, if its code raises, the cause."""
        records: list[bytes] = []
        size, limit = 0, self._limit
        try:
            provider = self._mapping[self._keys[client]]
            if isinstance(provider, ExternalDatasetProvider):
                iterator = ExternalDatasetIterator(provider.make_dataset(selector).records)
                while len(records) <= limit and size <= MAX_CLIENT_BYTES:
                    if not (some := list(itertools.islice(iterator, _RECORDS_AT_ONCE))):
                        return records
                    records += some
                    size += sum(map(len, some))
        except Exception as error:
            return f"{type(error).__name__}: {error}".encode(errors="replace").decode()
        if not records:
            raise InputError(
                f"{KEY}: client {client!r} has a {type(provider).__name__} in place of an "
                "ExternalDatasetProvider; ExternalDatasetProvider.from_function makes one"
            )
        passed = f"data.max_examples_per_client, {limit:,}" if len(records) > limit else "1 GiB"
        raise InputError(f"{KEY}: client {client!r} yields more than {passed}; is it endless?")
