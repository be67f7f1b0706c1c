"""A `tf.data` pipeline that the user already has, as a data set."""
