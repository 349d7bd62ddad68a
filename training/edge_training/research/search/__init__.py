"""Architecture search by network morphism (Huang et al. 2020, after Auto-Keras)."""
