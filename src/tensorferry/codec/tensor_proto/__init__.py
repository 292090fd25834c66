"""TensorFlow's TensorProto and its variants."""
