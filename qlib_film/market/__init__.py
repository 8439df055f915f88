"""Security codes, the calendar, trading rules, the reader of a Qlib directory, and forward returns."""
