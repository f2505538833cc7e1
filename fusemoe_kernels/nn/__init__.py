"""Layers, losses and the FuseMoE model."""

from fusemoe_kernels.nn.attention import MultiTimeAttention
from fusemoe_kernels.nn.experts import ExpertList, Experts, SharedLayerExperts
from fusemoe_kernels.nn.fusion import DenseFusion
from fusemoe_kernels.nn.gates import Gate, TopKGate
from fusemoe_kernels.nn.kmeans_gate import KMeansGate
from fusemoe_kernels.nn.missing import MissingModalities
from fusemoe_kernels.nn.model import FuseMoE
from fusemoe_kernels.nn.moe import HierarchicalMoE, MoE
from fusemoe_kernels.nn.multimodal import MultimodalMoE, MultiTaskMoE
from fusemoe_kernels.nn.projected_gates import AttentionGate, MLPGate
from fusemoe_kernels.nn.routed import Routing
from fusemoe_kernels.nn.training import init_from_data, parameter_groups

__all__ = [
    "AttentionGate",
    "DenseFusion",
    "ExpertList",
    "Experts",
    "FuseMoE",
    "Gate",
    "HierarchicalMoE",
    "KMeansGate",
    "MLPGate",
    "MissingModalities",
    "MoE",
    "MultiTaskMoE",
    "MultiTimeAttention",
    "MultimodalMoE",
    "Routing",
    "SharedLayerExperts",
    "TopKGate",
    "init_from_data",
    "parameter_groups",
]
