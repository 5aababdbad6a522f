"""Writes trips.csv, a made-up log of journeys, and the model that task.yaml trains on it."""

import pathlib

import keras
import numpy as np
import pyarrow as pa
import pyarrow.csv

USERS = 400
CITIES = np.array(["Accra", "Lima", "Oslo", "Pune", "Seoul", "Tunis"])
WEATHER = np.array(["dry", "rain", "snow"])
MODES = np.array(["walk", "bicycle", "bus", "car"])


def make_table(rng: np.random.Generator) -> pa.Table:
    user = np.repeat(np.arange(USERS), 3 + rng.lognormal(3, 0.7, USERS).astype(int))
    city = rng.integers(len(CITIES), size=USERS)[user]
    weather = rng.choice(len(WEATHER), len(user), p=[0.6, 0.3, 0.1])
    distance = rng.gamma(2, 2.5, len(user))
    appeal = (
        np.outer(distance - 4, [-1.5, -0.3, 0.3, 0.6])
        + np.outer(weather, [-1, -2, 1, 1])
        + rng.normal(0, 1.2, (len(CITIES), len(MODES)))[city]
        + rng.normal(0, 0.5, (USERS, len(MODES)))[user]
    )
    return pa.table(
        {
            "user": np.strings.add("u", user.astype(str)),
            "city": CITIES[city],
            "weather": WEATHER[weather],
            "distance_km": distance.round(1),
            "age": pa.array(rng.integers(16, 80, USERS)[user], mask=user % 10 == 0),
            "mode": MODES[(appeal + rng.gumbel(0, 0.6, appeal.shape)).argmax(axis=1)],
        }
    )


def make_model() -> keras.Model:
    trip = keras.Input((2 + len(WEATHER),), name="trip")
    city = keras.Input((), dtype="int32", name="city")
    places = keras.layers.Embedding(1 + len(CITIES), 4)(city)  # Row 0 is for an unknown city.
    hidden = keras.layers.Dense(16, "relu")(keras.layers.Concatenate()([trip, places]))
    return keras.Model([trip, city], keras.layers.Dense(len(MODES), "softmax")(hidden))


def main(folder: pathlib.Path) -> None:
    keras.utils.set_random_seed(0)
    pyarrow.csv.write_csv(make_table(np.random.default_rng(0)), folder / "trips.csv")
    make_model().save(folder / "model.keras")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent)
