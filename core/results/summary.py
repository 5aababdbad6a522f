"""A run in a few values, for a scheduler, and in a few lines, for a person."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core import files
from fedbeam.core.results.run import Run
from fedbeam.core.rounds.outcomes import FAILURE_COLUMNS, Outcomes

_COUNTS = tuple(Outcomes.concatenate([]).totals())
BOOKKEEPING = {
    *_COUNTS,
    *("round", "seconds", "failure_rate", "privacy_assumptions", "abandoned"),
    *("download_bytes", "upload_bytes", "eval_example_count", "eval_failed"),
}
_SHOWN_METRICS = 12
_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_CHARACTERS = 10, 8, 32


def is_headline(column: str) -> bool:
    """Whether it is one of the few metrics that say how a run is going."""
    return column.rpartition("/")[2].removeprefix("eval_") in ("loss", "accuracy", "epsilon")


def summarize(run: Run) -> dict[str, Any]:
    record, rounds = run.record, run.rounds

    def total(name: str) -> Any:
        return rounds[name].to_numpy().sum().item() if rounds.num_rows else 0

    return {
        "folder": run.folder,
        **{name: record[name] for name in ("status", "message", "round", "seed", "privacy")},
        "seconds": total("seconds"),
        "totals": {name: total(name) for name in _COUNTS},
        "metrics": {name: v for name, v in run.metrics.items() if name not in BOOKKEEPING},
        "thresholds": record["thresholds"],
    }


def commonest_failure(run: Run) -> str:
    """The message that most failed clients have, or "" where none failed."""
    messages = run.table("clients", ["error_message"])
    if not messages.num_rows:
        return ""
    counts = pc.value_counts(messages["error_message"].drop_null()).to_pylist()
    return max(counts, key=lambda each: each["counts"])["values"] if counts else ""


def summary_text(run: Run) -> str:
    summary = summarize(run)
    totals, rounds = summary["totals"], summary["round"]
    reason = f" ({summary['message']})" if summary["message"] else ""
    causes = ", ".join(f"{totals[n]:,} {n}" for n in FAILURE_COLUMNS.values() if totals[n])
    lines = [
        f"{summary['status'].capitalize()}: {rounds:,} round{'s' * (rounds != 1)} "
        f"in {summary['seconds']:.1f} s{reason}, seed {summary['seed']}",
        f"Clients: {totals['succeeded']:,} succeeded, {totals['failed']:,} failed"
        + (f" ({causes}); most often: {commonest_failure(run)}" if causes else ""),
    ]
    metrics = _leading(summary["metrics"])
    if failed := run.metrics.get("eval_failed"):
        metrics.append(("eval_failed", failed))
    width = max((len(name) for name, _ in metrics), default=0)
    lines += [f"  {name:<{width}}  {_show(value)}" for name, value in metrics]
    products = [
        name
        for name in ("model.keras", "server.ckp", "result", "exact", "errors")
        if files.stat(path := files.join(run.folder, name)) or files.walk(path)
    ]
    if "result" in products and summary["status"] == "finished":
        lines += _answer(run.result)
    lines.append(f"Results: {run.folder} ({', '.join([*products, 'rounds', 'clients'])})")
    return "\n".join(lines)


def _leading(metrics: dict[str, Any]) -> list[tuple[str, Any]]:
    """Scores and the privacy spent come first. The tables and `--json` have the rest."""
    names = [name for name in metrics if name != "weight" and not name.endswith("_client_mean")]
    names.sort(key=lambda name: (not name.startswith("eval_"), name not in ("epsilon", "delta")))
    return [(name, metrics[name]) for name in names[:_SHOWN_METRICS]]


def aligned(cells: list[list[str]]) -> list[str]:
    """A line for each row, in columns."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _answer(result: pa.Table) -> list[str]:
    """The corner of an analytics run's answer."""
    count, names = result.num_rows, result.column_names[:_SHOWN_COLUMNS]
    rows = [row.values() for row in result.select(names).slice(0, _SHOWN_ROWS).to_pylist()]
    title = f"Answer: {count:,} row{'s' * (count != 1)}"
    title += f", the first {len(rows)}" * (len(rows) < count)
    title += f", {len(names)} of {result.num_columns} columns" * (len(names) < result.num_columns)
    table = aligned([list(map(_cell, row)) for row in (names, *rows)])
    return [title, *(f"  {line}" for line in table)]


def _cell(value: Any) -> str:
    """Keys are clients' text, which must not reach the terminal as control codes."""
    text = "null" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."


def _show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
