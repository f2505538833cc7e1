"""Made-up MEDS tables: the pulse shows one hidden state of a patient, and the lactate another."""

import datetime

import numpy as np
import polars as pl

from fusemoe_kernels.training import Recipe

TINY = Recipe(width=16, hidden=16, num_queries=2, folds=2, epochs=1, pretraining=0.2)
MODALITIES = {"vitals": ["pulse"], "labs": ["lactate"], "patient": ["age"]}
ADMISSION = datetime.datetime(2020, 1, 1)


def tables(count, seed=0):
    """Shuffled events, and a row for each subject with its states `heart` and `blood`."""
    generator, first = np.random.default_rng(seed), 1000 * seed
    heart, blood = generator.normal(size=(2, count))
    rows = []
    for subject in range(count):
        rows.append((first + subject, None, "age", generator.uniform(20, 90)))
        for code, level, steps in (("pulse", heart, 4), ("lactate", blood, 2 * (subject % 8 > 0))):
            for minute in generator.integers(0, 24 * 60, steps).tolist():
                time = ADMISSION + datetime.timedelta(minutes=minute)
                rows.append((first + subject, time, code, level[subject] + generator.normal() / 5))
    events = pl.DataFrame(rows, ["subject_id", "time", "code", "numeric_value"], orient="row")
    states = pl.DataFrame({"subject_id": first + np.arange(count), "heart": heart, "blood": blood})
    states = states.with_columns(prediction_time=ADMISSION + datetime.timedelta(days=1))
    return events.sample(fraction=1, shuffle=True, seed=seed), states


def labels(states, **outcomes):
    """These outcomes as a table of labels; by default, whether the heart's state is high."""
    outcomes = outcomes or {"boolean_value": pl.col("heart") > 0.3}
    return states.select("subject_id", "prediction_time", **outcomes)
