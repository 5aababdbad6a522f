"""The steps that turn input files into a store: split, survey, plan, scatter and gather."""
