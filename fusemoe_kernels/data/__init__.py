"""From tables and ragged records to a model's input."""

from fusemoe_kernels.data.batching import collate
from fusemoe_kernels.data.physionet import PHYSIONET_CHANNELS, Stays, read_physionet
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.scaler import Scaler

__all__ = ["PHYSIONET_CHANNELS", "Samples", "Scaler", "Stays", "collate", "read_physionet"]
