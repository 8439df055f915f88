"""FiLM fusion rankers and RSAP-DFM for China A-shares, as a Qlib plugin. Importing this loads nothing heavy."""
