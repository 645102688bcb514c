name: own
data: {corpus: corpus}
model: {kind: gru_ctc, encoder: ./encoder, width: 32}
train:
  effective_batch: 16
  max_updates: 120
  learning_rate: 2e-2
  encoder_learning_rate: 1e-3
  freeze_encoder_updates: 20
  eval_every_updates: 60
  augment: {time_mask: 0}
