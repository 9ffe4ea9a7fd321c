"""The SQLite journal, the model repository, sink offsets and retention."""
