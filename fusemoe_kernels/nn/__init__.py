"""Layers, losses and the FuseMoE model."""

from fusemoe_kernels.nn.attention import MultiTimeAttention
from fusemoe_kernels.nn.gates.kmeans import KMeansGate
from fusemoe_kernels.nn.gates.projected import AttentionGate, MLPGate
from fusemoe_kernels.nn.gates.top_k import Gate, TopKGate
from fusemoe_kernels.nn.model.fusemoe import FuseMoE
from fusemoe_kernels.nn.model.missing import MissingModalities
from fusemoe_kernels.nn.moe.experts import ExpertList, Experts, SharedExperts, SharedLayerExperts
from fusemoe_kernels.nn.moe.fusion import DenseFusion
from fusemoe_kernels.nn.moe.layers import HierarchicalMoE, MoE
from fusemoe_kernels.nn.moe.multimodal import MultimodalMoE, MultiTaskMoE
from fusemoe_kernels.nn.moe.planning import Routing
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
    "SharedExperts",
    "SharedLayerExperts",
    "TopKGate",
    "init_from_data",
    "parameter_groups",
]
