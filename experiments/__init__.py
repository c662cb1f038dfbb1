"""One script per table or figure of the papers, for example `python -m experiments.esn_table1`."""
