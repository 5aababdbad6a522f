"""Times what a round spends outside training: select, close and epsilon.

python benchmarks/fleet.py [--rounds 10000]
"""

import argparse
import dataclasses
import time
from typing import Any

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Workload
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.privacy.budgeting import open_accounts
from fedbeam.core.privacy.tree import squared_sensitivity
from fedbeam.core.sampling.scheduling import build_scheduler
from fedbeam.core.task.reading import load_task

WORKLOAD = Workload(download_bytes=31_400, upload_bytes=31_400, examples=lambda counts: counts)
NOISE = {"clip_norm": 1.0, "noise_multiplier": 1.0}
DEVICES = {
    "examples_per_second": {"median": 1, "sigma": 0.7},
    "download_mbps": {"median": 20, "sigma": 1},
    "upload_mbps": {"median": 5, "sigma": 1},
    "jitter": 0.2,
    "dropout": 0.05,
    "deadline_seconds": 120,
    "report_goal": 800,
    "min_reports": 500,
}
RESTING = {
    "availability": {"hours": 16},
    "min_separation": 2,
    "retry": {"after_success_seconds": 60, "after_failure_seconds": 30},
}
CASES = {
    "plain": {},
    "privacy": {"privacy": NOISE},
    "privacy, devices": {"privacy": NOISE, "fleet": DEVICES},
    "tree noise, whole fleet": {
        "privacy": NOISE | {"mechanism": "tree"},
        "fleet": DEVICES | RESTING,
    },
    "limited participation": {"fleet": {"max_participations": 5000}},
}


@dataclasses.dataclass(frozen=True)
class Census:
    """As much of a population as a scheduler reads."""

    keys: np.ndarray
    counts: np.ndarray


def time_rounds(sections: dict[str, Any], clients: int, rounds: int) -> str:
    """Every case selects 1,000 clients a round."""
    task = load_task({"seed": 0, "training": {"clients_per_round": 1000}, **sections})
    everyone = np.arange(clients)
    counts = 1 + randomness.stream(0, "counts").lognormal(1.7, 1, clients).astype(np.int64)
    population: Any = Census(randomness.mix(everyone.astype(np.uint64)), counts)
    started = time.perf_counter()
    accounts = open_accounts(task, everyone)
    scheduler = build_scheduler(accounts.task if accounts else task, population, everyone, WORKLOAD)
    setup = time.perf_counter() - started

    state, seconds = scheduler.initial_state(), np.zeros(rounds)
    for round in range(1, rounds + 1):
        started = time.perf_counter()
        cohort = scheduler.select(state, round)
        selecting = time.perf_counter() - started
        outcomes = Outcomes.concatenate([Outcomes.success(cohort.participants), cohort.absent])
        started = time.perf_counter()
        state = scheduler.close(state, cohort, outcomes).state
        if accounts:
            accounts.columns(round, rounds)
        seconds[round - 1] = selecting + time.perf_counter() - started
    first, *_, last = (1e3 * tenth.mean() for tenth in np.array_split(seconds, 10))
    kilobytes = sum(value.nbytes for value in state.values()) / 1e3
    return f"{first:.3f} | {last:.3f} | {kilobytes:.0f} | {setup:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    rounds = parser.parse_args().rounds
    print("| Case | Clients | ms a round, first tenth | last tenth | State, kB | Set-up, s |")
    print("|---|---|---|---|---|---|")
    for name, sections in CASES.items():
        for clients in (6_000, 10_000, 1_000_000):
            print(f"| {name} | {clients:,} | {time_rounds(sections, clients, rounds)} |")

    started = time.perf_counter()
    last = [squared_sensitivity(round, 6, 313) for round in range(1, 2001)][-1]
    seconds = time.perf_counter() - started
    print(
        f"\nTree sensitivity of each of Gboard's 2,000 rounds: {seconds:.3f} s; the last is {last}"
    )
    for sampling in ("poisson", "fixed"):
        training = {"rounds": 1000, "clients_per_round": 100, "sampling": sampling}
        task = load_task({"training": training, "privacy": {"target_epsilon": 3}})
        started = time.perf_counter()
        open_accounts(task, np.arange(10_000))
        print(f"Solving for the noise, {sampling}: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
