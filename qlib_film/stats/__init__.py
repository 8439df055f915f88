"""Cross-sectional ranks and regression, performance measures and inference."""
