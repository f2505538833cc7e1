import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from fusemoe_kernels.data import Samples
from fusemoe_kernels.training.folds import Epochs, subject_folds

SAMPLES = st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, 1, torch.nan])), min_size=8)


@given(SAMPLES, st.integers(2, 4))
def test_each_labelled_sample_is_in_the_one_fold_of_its_subject(samples, count):
    subjects, labels = (torch.tensor(column) for column in zip(*samples, strict=True))
    labelled = ~labels.isnan()
    assume(len(subjects[labelled].unique()) >= count)
    folds = subject_folds(labels[:, None].float(), subjects, count, torch.Generator())
    assert torch.cat(folds).sort().values.tolist() == labelled.nonzero()[:, 0].tolist()
    sizes = [len(subjects[fold].unique()) for fold in folds]
    assert sum(sizes) == len(subjects[labelled].unique())
    assert max(sizes) - min(sizes) <= 1


def test_fixed_shapes_ignore_a_long_sample_and_targets_follow_their_rows():
    lengths = [1 + row % 5 for row in range(63)] + [5000]
    records = [{"x": (torch.arange(n), torch.full((n,), row))} for row, n in enumerate(lengths)]
    rows = torch.arange(64)
    epochs = Epochs(Samples.from_records(records), rows, rows, 16, torch.Generator(), True)
    batches = list(epochs)
    assert sorted(map(len, batches)) == [1, 1, 1, 2]
    assert {parts[0][0]["x"][0].shape for parts in batches if len(parts) == 1} == {(16, 5, 1)}
    parts = [part for parts in batches for part in parts]
    assert all(inputs["x"][0][:, 0, 0].tolist() == targets.tolist() for inputs, targets in parts)
    assert sorted(row for _, targets in parts for row in targets.tolist()) == list(range(64))
