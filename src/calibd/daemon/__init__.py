"""The instruments at run time: supervision, the scan pipeline, group commit and refits."""
