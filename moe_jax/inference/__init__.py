"""Running a trained model: one batching engine, under generation and evaluation alike."""
