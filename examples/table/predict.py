"""Applies a trained model.keras, and the preprocessing inside it, to new rows."""

import sys

import keras

from fedbeam import saved_encoder

TRIPS = {
    "city": ["Oslo", "Oslo"],
    "weather": ["dry", "snow"],
    "distance_km": [0.6, 14.0],
    "age": [34, None],
}


def predict(path: str) -> list[str]:
    model, encoder = keras.saving.load_model(path), saved_encoder(path)
    return encoder.decode(model(encoder.transform(TRIPS))).tolist()


if __name__ == "__main__":
    print(predict(sys.argv[1]))
