"""Writes messages.jsonl, made-up short messages, and the models of this folder's two tasks."""

import json
import pathlib

import keras
import numpy as np

USERS = 200
OPENINGS = ["Can we", "Let's", "I would like to", "Do you want to", "Remember to"]
PLANS = {
    "food": ["cook some rice", "order a pizza", "bake the bread", "try that new soup"],
    "sport": ["watch the match", "go for a run", "book the tennis court", "swim a few laps"],
    "work": ["finish the slides", "move the meeting", "send that invoice", "review my draft"],
}
TIMES = ["today?", "tomorrow.", "after lunch!", "on Friday.", "next week."]


def main(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    with open(folder / "messages.jsonl", "w") as file:
        for user in range(USERS):
            interests = rng.dirichlet([0.5] * len(PLANS))
            for topic in rng.choice(list(PLANS), 2 + int(rng.lognormal(2.5, 0.8)), p=interests):
                text = " ".join(rng.choice(part) for part in (OPENINGS, PLANS[topic], TIMES))
                print(json.dumps({"user": f"u{user}", "text": text, "topic": topic}), file=file)

    keras.utils.set_random_seed(0)
    layers = keras.layers
    topics = [
        keras.Input((12,), dtype="int32"),
        layers.Embedding(100, 16, mask_zero=True),
        layers.GlobalAveragePooling1D(),
        layers.Dense(len(PLANS), "softmax"),
    ]
    keras.Sequential(topics).save(folder / "topics.keras")
    characters = [
        keras.Input((40,), dtype="int32"),
        layers.Embedding(48, 8),
        layers.GRU(32, return_sequences=True),
        layers.Dense(48, "softmax"),
    ]
    keras.Sequential(characters).save(folder / "characters.keras")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent)
