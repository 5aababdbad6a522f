"""The daily windows in which devices can be selected."""

import dataclasses
import functools

import numpy as np

HOUR = 3600
DAY = 24 * HOUR


@dataclasses.dataclass(frozen=True)
class DailyWindows:
    """Each client's daily window, in whole seconds so that its edges are exact."""

    opens: np.ndarray
    """When it opens, in seconds after midnight."""
    lasts: np.ndarray
    """How long it stays open. It may run past midnight."""

    @classmethod
    def from_hours(cls, opens: np.ndarray, lasts: np.ndarray) -> "DailyWindows":
        opens, lasts = (np.round(hours * HOUR).astype(np.int32) for hours in (opens, lasts))
        return cls(opens % DAY, lasts)

    @functools.cached_property
    def open_share(self) -> float:
        """The share of the devices that is available, on average over a day."""
        return float(self.lasts.mean()) / DAY

    def are_open(self, clients: np.ndarray, time: float) -> np.ndarray:
        since = int(time % DAY) - self.opens.take(clients)
        lasts = self.lasts.take(clients)
        return ((since >= 0) & (since < lasts)) | (since + DAY < lasts)

    def first_time_available(
        self, clients: np.ndarray, ready: np.ndarray, needed: int, earliest: float
    ) -> float:
        """When `needed` clients are first both inside their windows and past their `ready` times.

        Looks at least a day beyond `earliest`, and returns `earliest` if that finds no such time.
        """
        midnights = (earliest // DAY + np.arange(-1, 2)[:, None]) * DAY
        opens = midnights + self.opens[clients]
        closes = opens + self.lasts[clients]
        opens = np.maximum(opens, np.maximum(ready, earliest))
        usable = opens < closes
        opens, closes = np.sort(opens[usable]), np.sort(closes[usable])
        present = np.arange(1, len(opens) + 1) - np.searchsorted(closes, opens, "right")
        enough = opens[present >= needed]
        return float(enough[0]) if len(enough) else earliest
