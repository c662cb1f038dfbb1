"""Code shared by the experiment scripts: protocols, the runner, result files, tables and plots."""
