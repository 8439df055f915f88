"""HTML sections and plots."""
