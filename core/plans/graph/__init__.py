"""Reading a plan's GraphDefs, and running them safely on stock TensorFlow."""
