"""The report: one offline page, drawn from a run's tables."""
