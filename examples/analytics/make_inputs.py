"""Writes visits.parquet, the made-up browsing log that this folder's tasks use."""

import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

USERS = 20_000
COUNTRIES = {"BR": 0.2, "DE": 0.1, "IN": 0.4, "JP": 0.05, "US": 0.25}
SEARCHES = ["weather", "news", "maps", "translate", "football", "recipes", "trains", "music"]


def main(folder: pathlib.Path, users: int = USERS) -> None:
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(users), rng.geometric(0.15, users))
    country = rng.choice(len(COUNTRIES), users, p=list(COUNTRIES.values()))[user]
    # A few searches are common, and most are made by one or two people.
    ranks = rng.zipf(1.3, len(user)) - 1
    visits = {
        "user": user,
        "country": np.array(list(COUNTRIES))[country],
        "day": np.datetime64("2025-03-01") + rng.integers(7, size=len(user)),
        "load_ms": rng.lognormal(5.5 + 0.2 * country, 0.6).round(),
        "search": [SEARCHES[rank] if rank < len(SEARCHES) else f"rare {rank}" for rank in ranks],
    }
    pq.write_table(pa.table(visits), folder / "visits.parquet")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent)
