"""The model, its file format and the compiled scorer. Nothing here imports scikit-learn."""
