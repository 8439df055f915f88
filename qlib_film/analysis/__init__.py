"""Analysis of signals, factors and portfolios."""
