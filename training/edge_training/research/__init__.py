"""The papers' networks, the ablation studies and the architecture search."""
