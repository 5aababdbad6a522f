"""The last path: the model's own `train_step` and `test_step`, on real variables."""
