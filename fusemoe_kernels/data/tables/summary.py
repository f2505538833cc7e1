"""What was read, in a few lines."""

from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.schema import Code, Schema
from fusemoe_kernels.data.tables.columns import listed
from fusemoe_kernels.data.tables.labels import Labels

MOST_LISTED = 24


def describe(samples: Samples, schema: Schema, labels: Labels, *, is_new: bool) -> list[str]:
    """The samples, the task, and for a new schema, the modalities."""
    lines = [f"{len(samples):,} samples of {labels.subjects.n_unique():,} subjects."]
    if labels.values is not None and (target := schema.target):
        classes = f"; classes {listed(target.classes)}" if target.classes else ""
        missing = int(labels.values.isnan().sum())
        gaps = f"; {missing:,} missing" if missing else ""
        lines.append(f"Labels: {listed(target.names)} ({target.task}{classes}{gaps}).")
    for name, modality in schema.modalities.items() if is_new else ():
        kind = "static" if modality.static else "series"
        size = (
            f"vectors of {modality.width}"
            if modality.width
            else f"{len(modality.channels)} channels"
        )
        share = samples.present[name].float().mean()
        codes = listed([_described(code) for code in modality.codes], MOST_LISTED)
        lines.append(f"Modality {name} ({kind}, {size}, in {share:.0%} of samples): {codes}.")
    if labels.times is None and len(samples.static) < len(samples.modalities):
        lines.append("With no prediction_time, each sample sees all of its subject's events.")
    if empty := labels.subjects.filter((samples.lengths == 0).numpy()).to_list():
        lines.append(
            f"Samples with no events: {len(empty):,}, of {listed(list(dict.fromkeys(empty)), 5)}."
        )
    return lines


def _described(code: Code) -> str:
    if code.categories:
        return f"{code.name} ({len(code.categories)} categories)"
    return f"{code.name} (as age)" if code.kind == "age" else code.name
