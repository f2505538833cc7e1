"""Stand-ins for the classes of existing FuseMoE and mTAN code."""
