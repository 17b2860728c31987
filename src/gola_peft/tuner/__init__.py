"""A live adapter: validate, inject, load and repartition it. This package creates the training states."""
