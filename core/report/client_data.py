"""The clients' data: how much each holds, and how its labels are skewed."""

from collections.abc import Sequence

import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.core.models.features.sample import sample_clients
from fedbeam.core.report import charts, client_rows
from fedbeam.core.report.charts import Line
from fedbeam.core.report.elements import Chart, Element, Note, Section
from fedbeam.core.report.views import RunView, titled
from fedbeam.core.results.summary import counted
from fedbeam.core.stores import column_values
from fedbeam.core.stores.schemas import find_column
from fedbeam.core.stores.store import Store

SAMPLED_CLIENTS = 60


def population(views: Sequence[RunView]) -> Section:
    """Charts the clients' sizes and labels. Runs that split the same data alike are shown once."""
    distinct: dict[bytes, tuple[RunView, Store | None]] = {}
    for view in views:
        store = _open_store(view)
        key = repr(store.source).encode() + store.counts.tobytes() if store else view.name.encode()
        distinct.setdefault(key, (view, store))
    shown = [view for view, _ in distinct.values()]
    found: list[Element] = []
    for view, store in distinct.values():
        if store is None:
            found.append(Note(f"The store of {view.name} is gone, so its labels cannot be shown."))
        counts = store.counts if store else client_rows.sizes(view).column(0).to_numpy()
        if not counts.any():
            continue
        found.append(
            _size_histogram(titled("Clients by size", view, shown), counts, store is not None)
        )
        if store and not view.hides_clients:  # Labels are cells, and each bar is one client.
            skew = _label_skew_chart(titled("Labels of clients", view, shown), view, store)
            if skew:
                found.append(skew)
    return Section("The clients' data", found)


def _open_store(view: RunView) -> Store | None:
    try:
        return view.run.store()
    except InputError:
        return None


def _size_histogram(title: str, counts: np.ndarray, whole_population: bool) -> Chart:
    nonempty = counts[counts > 0]
    who = (
        f"{len(counts):,} clients hold" if whole_population else f"{len(counts):,} clients reported"
    )
    caption = f"{who} {counts.sum():,} examples: "
    if counts.min() == counts.max():
        caption += f"{counts[0]:,} each."
    else:
        caption += f"from {counts.min():,} to {counts.max():,} each, "
        caption += f"with a median of {np.median(counts):,.0f}."
    if empty := len(counts) - len(nonempty):
        caption += f" Not drawn: {counted(empty, 'client')} with none."
    return charts.histogram(title, nonempty, "examples a client", caption)


def _label_column(view: RunView, store: Store) -> str | None:
    """The model's class label, or else the label by which the data was split."""
    names = [
        value
        for key, value in view.settings.items()
        if key.startswith("data.") and key.endswith(".label")
    ]
    if view.encoder:
        class_labels = [
            feed.fields[0].column
            for feed in view.encoder.targets
            if feed.classes and len(feed.fields) == 1 and not feed.mask_shape
        ]
        names = class_labels + names
    for name in names:
        try:
            return find_column(store.schema, name, "label")
        except InputError:  # The column is made by model.preprocess, and is not stored.
            continue
    return None


def _label_skew_chart(title: str, view: RunView, store: Store) -> Chart | None:
    """Charts each label's share in a sample of clients; None if there are no labels to show."""
    column = _label_column(view, store)
    if not column:
        return None
    rows = store.read(sample_clients(store, np.arange(len(store)), SAMPLED_CLIENTS), [column])
    flat = column_values.flatten(rows.table[column])
    owners = np.repeat(np.arange(len(rows.offsets) - 1), np.diff(rows.offsets))[flat.rows()]
    if column_values.is_numeric(flat.values.type) and flat.lengths.max(initial=0) > 1:  # One-hot.
        labels = np.arange(len(owners)) - (np.cumsum(flat.lengths) - flat.lengths)[flat.rows()]
        kept = column_values.numbers(flat.values) > 0.5
    else:
        labels, kept = flat.values.to_numpy(zero_copy_only=False), ~column_values.nulls(flat.values)
    names, classes = np.unique(labels[kept], return_inverse=True)
    if len(names) < 2:
        return None
    label_counts = np.zeros((len(rows.offsets) - 1, len(names)))
    np.add.at(label_counts, (owners[kept], classes), 1)
    label_counts = label_counts[label_counts.any(axis=1)]
    shares = label_counts / label_counts.sum(axis=1, keepdims=True)
    shares = shares[np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))]
    common = np.sort(np.argsort(-label_counts.sum(axis=0), kind="stable")[: len(charts.COLORS)])
    x = np.arange(1, len(shares) + 1)
    layers = [
        Line(_label_text(names[label]), x, shares[:, label], charts.color(index))
        for index, label in enumerate(common)
    ]
    if len(common) < len(names):
        rest = 1 - shares[:, common].sum(axis=1)
        layers.append(Line(f"{len(names) - len(common):,} others", x, rest, charts.GREY))
    caption = (
        f"A bar for each of {counted(len(shares), 'sampled client')}. A typical client's "
        f"commonest label makes up {np.median(shares.max(axis=1)):.0%} of its examples; "
        f"with all pooled, {label_counts.sum(axis=0).max() / label_counts.sum():.0%}."
    )
    return charts.stacked(title, layers, "clients, by commonest label", caption, shares=True)


def _label_text(label: object) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    return (f"{label:g}" if isinstance(label, float) else str(label))[:40]
