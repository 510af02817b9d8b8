"""Format readers. `dispatch` selects one for a path or dataset name, and returns its `RawDataset`."""
