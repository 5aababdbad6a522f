"""A provider that stays in the caller's process, as the worker process sees it."""

from collections.abc import Iterator

from fedbeam.core import user_code
from fedbeam.core.processes.caller import CallerObject
from fedbeam.core.stores.providers import ExternalDataset, ExternalDatasetProvider


class CallersProvider(ExternalDatasetProvider):
    """Make it in the caller, and send it. Records are fetched one by one, as they are asked for."""

    def __init__(self, provider: ExternalDatasetProvider) -> None:
        self._reference = user_code.register(provider)

    def make_dataset(self, selector: bytes) -> ExternalDataset:
        dataset = CallerObject(_OpenDataset, self._reference, selector)

        def records() -> Iterator[bytes]:
            number = dataset.call(_OpenDataset.begin_pass)
            while (record := dataset.call(_OpenDataset.next_record, number)) is not None:
                yield record

        return ExternalDataset.from_function(records)


class _OpenDataset:
    """The caller's side: the real dataset, and an iterator for each pass over it."""

    def __init__(self, reference: str, selector: bytes) -> None:
        self._dataset = user_code.load(reference, "data").make_dataset(selector)
        self._passes: list[Iterator[bytes]] = []

    def begin_pass(self) -> int:
        self._passes.append(iter(self._dataset))
        return len(self._passes) - 1

    def next_record(self, number: int) -> bytes | None:
        return next(self._passes[number], None)
