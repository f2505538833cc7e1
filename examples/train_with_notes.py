"""Fuse vital signs with clinical notes, which a sentence-transformers model turns into vectors.

    pip install sentence-transformers
    python examples/train_with_notes.py

The patients and their notes are made up. The pulse shows one cause of death, and the notes another.
"""

import argparse

import numpy as np
import polars as pl
from sentence_transformers import SentenceTransformer

from fusemoe_kernels.training import Estimator, Recipe

REASSURING = [
    "Awake, oriented and chatting with family.",
    "Walked to the chair without help.",
    "Ate most of the meal and slept well.",
    "Breathing comfortably on room air.",
]
WORRYING = [
    "Drowsy, confused and hard to rouse.",
    "Skin is cold and mottled up to the knees.",
    "Almost no urine despite fluids.",
    "Struggling for breath, and tiring.",
]
ROUTINE = ["Dressing changed.", "Seen on the ward round.", "Bloods sent.", "Relatives phoned."]
HOURS = 48


def simulate(count):
    """Tables of pulses, notes and labels. A quarter of the patients have no note."""
    draw, pulses, notes = np.random.default_rng(0), [], []
    heart, frailty = draw.normal(size=(2, count))
    for patient in range(count):
        for hour in draw.uniform(0, HOURS, 12):
            pulses.append((patient, hour, "pulse", draw.normal(85 + 12 * heart[patient], 10)))
        for hour in draw.uniform(0, HOURS, draw.integers(0, 4)):
            finding = draw.choice(
                WORRYING if draw.normal(frailty[patient], 0.5) > 0 else REASSURING
            )
            notes.append((patient, hour, "note", f"{draw.choice(ROUTINE)} {finding}"))
    died = heart + 2 * frailty + draw.logistic(size=count) > 2
    return (
        pl.DataFrame(pulses, ["subject_id", "time", "code", "numeric_value"], orient="row"),
        pl.DataFrame(notes, ["subject_id", "time", "code", "text"], orient="row"),
        pl.DataFrame({"subject_id": range(count), "prediction_time": HOURS, "boolean_value": died}),
    )


def embed(notes, model_name):
    """The notes with an `embedding` in place of each text, which makes them a modality."""
    texts = notes["text"].unique(maintain_order=True)
    vectors = SentenceTransformer(model_name).encode(texts.to_list())
    return notes.join(pl.DataFrame({"text": texts, "embedding": vectors}), on="text").drop("text")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    pulses, notes, labels = simulate(1200)
    notes = embed(notes, parser.parse_args().model)
    train, test = labels.head(800), labels.tail(400)
    for title, events in (("pulse alone", pulses), ("pulse and notes", [pulses, notes])):
        model = Estimator(Recipe(folds=3)).fit(events, train)
        auroc = model.evaluate(events, test)["auroc"]
        print(
            f"AUROC with {title}: {auroc['value']:.3f} ({auroc['low']:.3f} to {auroc['high']:.3f})"
        )


if __name__ == "__main__":
    main()
