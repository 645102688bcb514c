# Keys that change together are listed under their section. The rate grows as the square root of the batch.
train:
  - {effective_batch: 64, learning_rate: 1.4e-4, max_updates: 24000}
  - {effective_batch: 128, learning_rate: 2e-4, max_updates: 12000}
  - {effective_batch: 256, learning_rate: 2.8e-4, max_updates: 6000}
