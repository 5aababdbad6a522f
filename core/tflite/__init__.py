"""TFLite models: reading them, exporting them from Keras, and benchmarking them on LiteRT."""
