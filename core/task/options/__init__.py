"""tf.data's Options message: reading it, and what each field does here."""
