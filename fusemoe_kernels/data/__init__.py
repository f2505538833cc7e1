"""From tables and ragged records to a model's input."""

from fusemoe_kernels.data.batching import collate
from fusemoe_kernels.data.dataset import Dataset, read_tables
from fusemoe_kernels.data.physionet import PHYSIONET_CHANNELS, Stays, read_physionet
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.scaler import Scaler
from fusemoe_kernels.data.schema import Code, Modality, Schema, Target

__all__ = [
    "PHYSIONET_CHANNELS",
    "Code",
    "Dataset",
    "Modality",
    "Samples",
    "Scaler",
    "Schema",
    "Stays",
    "Target",
    "collate",
    "read_physionet",
    "read_tables",
]
