name: tones
storage: runs
model:
  kind: speech_llm
  encoder: log-mel
  llm: ./llama
  projector:
    width: 4
    stack_frames: 4
  tuning: lora
  lora:
    rank: 2
train:
  effective_batch: 3
  max_updates: 40
  learning_rate: 0.02
  eval_every_updates: 100
  precision: fp32
  augment:
    time_mask: 0.0
  checkpoint_every_updates: 5
decode:
  beam_size: 2
cluster:
  micro_batch_seconds: 1.5
data:
  corpus: corpus
