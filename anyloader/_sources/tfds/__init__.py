"""Records of tf.train.Example: plain files, and datasets that TensorFlow Datasets prepared."""
